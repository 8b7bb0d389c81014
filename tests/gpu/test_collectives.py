"""torch's real symmetric-memory all-reduce and its proof, between two ranks on one card.

The server never tries it there. The ranks take turns on the card, so the times say nothing about real links.
"""

import multiprocessing
import os
import socket
import time
import traceback

import pytest

pytestmark = pytest.mark.gpu

SECONDS = 30


def test_two_ranks_on_one_card_prove_both_methods_and_agree():
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + SECONDS
    answers = context.Queue()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ranks = [context.Process(target=_report, args=(rank, listener, answers)) for rank in range(2)]
        for rank in ranks:
            rank.start()
    outcomes = []
    try:
        for _ in ranks:
            outcomes.append(answers.get(timeout=max(0, deadline - time.monotonic())))
            assert not isinstance(outcomes[-1], str), outcomes[-1]
    finally:
        for rank in ranks:
            rank.kill()  # A kernel that waits for its peer never ends by itself.
            rank.join(SECONDS)
    print(outcomes[0])
    choice, problems, is_exact = outcomes[0]
    assert outcomes[0] == outcomes[1]
    assert not choice.has_failed and problems == [None, None] and is_exact


def _report(rank, listener, answers):
    try:
        answers.put(_prove(rank, listener))
    except Exception:
        answers.put(traceback.format_exc())
    time.sleep(SECONDS)  # Its peer may still need its memory and its store.


def _prove(rank, listener):
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    import torch

    from rankguard.runtime.cuda.all_reduce_proof import AllReduceProof
    from rankguard.runtime.cuda.card import open_card
    from rankguard.runtime.cuda.small_all_reduce import SymmetricBuffer, why_unavailable
    from rankguard.runtime.distributed import Communicator
    from rankguard.runtime.self_check import make_deployment, standalone_launch

    deployment = make_deployment(device="cuda", dtype="bfloat16", ranks=2, hidden=8192, max_step_tokens=1)
    launch, card = standalone_launch(deployment, rank, (0, 0), listener.getsockname()), open_card(0)
    with torch.inference_mode():
        communicator = Communicator(launch, os.dup(listener.fileno()), card.prepare_backend(launch), card.device)
        communicator.all_reduce(torch.zeros(1, device=card.device))  # NCCL connects before any capture, as in a rank.
        assert not (reason := why_unavailable(deployment, communicator, card.device)), reason
        buffer = SymmetricBuffer(deployment, card.device, 33)
        proof, methods = AllReduceProof(launch, communicator, buffer), (buffer.one_shot, buffer.two_shot)
        problems = [proof.problem_of(method, 33) for method in methods]
        sums = [communicator.all_reduce(torch.full_like(buffer.rows, rank + 1), method) for method in methods]
        return proof.choose(), problems, all(bool((each == 3).all()) for each in sums)
