"""Checks of the GPU path that run both in the interpreter and on a card. Each takes the open card's device."""

import math
from functools import partial

import numpy as np
import torch
from msgspec.structs import replace

from rankguard.kernels import reference
from rankguard.kernels.cuda.backend import CudaBackend
from rankguard.kernels.cuda.matrices import CudaPacking, linear
from rankguard.kernels.cuda.sampling import sample
from rankguard.kernels.ops import SamplingBatch
from rankguard.runtime.cuda.card import open_card
from rankguard.runtime.cuda.device import CudaDevice
from rankguard.runtime.cuda.survey import survey
from rankguard.runtime.trial import standalone_launch
from rankguard.spec.weight_formats import MatrixForm
from tests.kernels import harness
from tests.kernels.harness import layers_of

SMALL = {"layers": 1, "heads": 4, "kv_heads": 2}
BIASED = layers_of(biased=True)
LONG = [[(1, 0, 290), (0, 0, 127)], [(0, 127, 128), (1, 290, 291)], [(0, 128, 129), (1, 291, 300)]]
TWIN_CASES = {
    "float32": {},
    "float16": SMALL | BIASED | {"dtype": "float16", "tied": True, "head_dim": 128},
    "bfloat16": SMALL | {"dtype": "bfloat16", "head_dim": 64},
    "a rank that starts inside a group": {"layers": 1, "ranks": 4, "rank": 1},
    "no grouping, and an odd head size": SMALL | {"kv_heads": 4, "head_dim": 80, **layers_of(head_norms=True)},
    "a group above 16": SMALL | {"heads": 18, "kv_heads": 1},
    "a window": SMALL | {"layers": 2, **layers_of(0, 20)},
    "several splits": SMALL | {"max_model_len": 320, "steps": LONG},
    "several splits of a window": SMALL | {"max_model_len": 320, "steps": LONG, **layers_of(150, 0)},
    "int8 cache": SMALL | {"cache_dtype": "int8", "head_dim": 48},
    "fp8 cache": SMALL | {"cache_dtype": "fp8", "dtype": "float16", "head_dim": 32},
    "4 bits": SMALL | BIASED | {"group_size": 32, "dtype": "float16"},
}


def run(check, *arguments):
    with torch.inference_mode():
        check(open_card(0).device, *arguments)


def matches_twin(device, case):
    options = dict(case)
    trial_options = {key: options.pop(key) for key in ("rank", "steps") if key in options}
    deployment = harness.make_deployment(device="cuda", **options)
    harness.assert_matches_twin(deployment, CudaBackend, CudaPacking(deployment.dtype), device=device, **trial_options)


def multiplies_4_bits(device, tokens, group_size, dtype):
    form = MatrixForm(outputs=150, inputs=3 * group_size, group_size=group_size, biased=True)
    matrix = harness.random_matrix(form, CudaPacking(dtype), torch.Generator().manual_seed(0), device)
    twin = harness.random_matrix(form, reference.ReferencePacking(dtype), torch.Generator().manual_seed(0))
    x = torch.randn(tokens, form.inputs, generator=torch.Generator().manual_seed(1)).to(getattr(torch, dtype))
    precision = 1e-5 if dtype == "float32" else 2e-2
    product = linear(x.to(device), matrix).float().cpu()
    torch.testing.assert_close(product, reference.linear(x.float(), twin), atol=precision, rtol=precision)
    stored = sum(part.nbytes for name, part in matrix.parts.items() if name != "bias")
    assert stored == form.outputs * (form.inputs // 2 + 3 * 3)


def samples_like_twin(device, vocab):
    deployment = harness.make_deployment()
    backend = CudaBackend(deployment, 0, None, harness.nan_cache(deployment, 0, device))
    harness.assert_samples_like_twin(backend, vocab, device=device)


def samples_in_proportion(device):
    """Judged by the distribution itself, since the twin shares the noise."""
    samples, shares = 120, torch.tensor([0.1, 0.5, 0.3, 0.06, 0.04])
    sampling_params = torch.tensor([1, 0, 0.85, 0]).repeat(samples, 1)
    keys = torch.stack([torch.full((samples,), 7), torch.arange(samples)], 1)
    chosen = sample(
        shares.log().repeat(samples, 1).to(device), SamplingBatch(sampling_params.to(device), keys.to(device))
    )
    expected = torch.tensor([0.1, 0.5, 0.3, 0, 0]) / 0.9 * samples
    assert ((chosen.cpu().bincount(minlength=5) - expected).abs() <= 3 * expected.sqrt()).all()


def reaches_past_2_to_the_31(device):
    deployment = harness.make_deployment(device="cuda", cache_dtype="int8", **SMALL)
    decoder = harness.random_decoder(deployment, 0, CudaPacking("float32"), device)
    skipped = 2**31 // deployment.block_bytes(0) + 1
    results = []
    for first_block in (0, skipped):
        size = (first_block + deployment.num_blocks) * deployment.block_bytes(0)
        backend = CudaBackend(deployment, 0, decoder, torch.empty(size, dtype=torch.uint8, device=device))
        tables = harness.shuffled_block_tables(deployment, device) + first_block
        for segments in ([(0, 0, 40)], [(0, 40, 41), (1, 0, 5)]):
            result = backend.forward(harness.make_batch(deployment, segments, tables), harness.Tap())
        results.append(result)
    assert results[0].isfinite().all() and torch.equal(*results)


def counts_collectives(device):
    rank = CudaDevice(standalone_launch(harness.make_deployment(device="cuda")), None)
    collectives = rank.connect()
    sound, bad = torch.zeros(300, 96, device=device), torch.zeros(300, 96, device=device)
    bad[299, 0] = math.inf
    tallies = []
    for partials in ([sound], [sound, bad, bad], [sound]):
        for values in partials:
            collectives.all_reduce(values)
        tallies.append(rank.tally())
    assert [array.tolist() for array in rank.download(tallies).wait()] == [[2, 0, 0], [8, 0, 5], [10, 0, 0]]
    assert rank.progress.tolist() == [10, 0, 0]


def uploads_stay_apart(device):
    rank = CudaDevice(standalone_launch(harness.make_deployment(device="cuda")), None)
    downloads = [rank.download([rank.upload(np.full(100_000, value), np.int32) + 1]) for value in range(50)]
    assert all((download.wait()[0] == value + 1).all() for value, download in enumerate(downloads))


def graphs_pad_on_the_scratch_row(device):
    """Warm-up and padding change neither a request's blocks nor its logits, after a fuller step too."""
    deployment = harness.make_deployment(device="cuda", **SMALL)
    steps = [[(row, 0, 3 + row) for row in range(4)], [(row, 3 + row, 4 + row) for row in range(4)]]
    steps += [[(2, 6, 7), (0, 4, 5), (1, 5, 6)], [(3, 7, 8)]]
    outcomes = []
    for eager in (True, False):
        rank = CudaDevice(standalone_launch(replace(deployment, enforce_eager=eager)), None)
        cache, tables = harness.nan_cache(deployment, 0, device), harness.shuffled_block_tables(deployment, device)
        backend = rank.backend(harness.random_decoder(deployment, 0, rank.packing, device), cache)
        collectives = rank.connect()
        forward = rank.accelerate(partial(backend.forward, collectives=collectives), tables)
        owned = cache[deployment.block_bytes(0) :].view(torch.float32)
        assert owned.isnan().all()
        ticks = int(rank.progress[0])
        logits = [forward(harness.make_batch(deployment, segments, tables)).clone() for segments in steps]
        assert rank.tally().tolist() == [ticks + 2 * len(steps) * deployment.shape.collectives_per_step, 0, 0]
        outcomes.append((torch.cat(logits), owned))
    assert outcomes[0][0].isfinite().all()
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-4, equal_nan=True)


def has_fp8():
    return open_card(0).report().has_fp8


def memory_is_found_lasting():
    assert survey(0).lasting_memory


CASES = {
    **{f"twin: {name}": (matches_twin, case) for name, case in TWIN_CASES.items()},
    "4 bits, 1 token": (multiplies_4_bits, 1, 128, "float16"),
    "4 bits, 17 tokens": (multiplies_4_bits, 17, 48, "float32"),
    "4 bits, 130 tokens": (multiplies_4_bits, 130, 256, "bfloat16"),
    "sampler, one tile": (samples_like_twin, 203),
    "sampler, two tiles": (samples_like_twin, 5003),
    "sampler's distribution": (samples_in_proportion,),
    "far offsets": (reaches_past_2_to_the_31,),
    "progress": (counts_collectives,),
    "staging": (uploads_stay_apart,),
    "graphs": (graphs_pad_on_the_scratch_row,),
}
