"""`rankguard serve` with ranks that do no arithmetic. Everything in the front, and the RPC, is the real thing."""

import asyncio
import os
import random
import subprocess
import sys
import threading
import time

import msgspec

from rankguard.rpc.channel import Line
from rankguard.rpc.keeper import WaitForExit
from rankguard.rpc.messages import Heartbeat, Launch, Masks, Ready, Result, Step

STEP_SECONDS = "IDLE_RANKS_STEP_SECONDS"
COLLECTIVES_PER_STEP = 4  # Those of a model with one layer.


def allowed_near(token, mask):
    """The next that the mask allows, or else its last. So an end token, whose id is low, comes only when it must."""
    bits = int.from_bytes(mask, "little")
    return token + (later & -later).bit_length() - 1 if (later := bits >> token) else bits.bit_length() - 1


def run_rank():
    launch = msgspec.json.decode(sys.stdin.readline(), type=Launch)
    epoch, rank, deployment = launch.epoch, launch.rank, launch.deployment
    pause, tokens = float(os.environ.get(STEP_SECONDS, 0)), random.Random(0).choices(range(300, 20000), k=2048)

    def beat():
        line = Line(launch.endpoints.heartbeats, launch.endpoints, epoch, rank)
        while True:
            line.send(Heartbeat(epoch, rank, 0, 1.0))
            time.sleep(launch.heartbeat_seconds)

    threading.Thread(target=beat, daemon=True).start()
    threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
    line = Line(launch.endpoints.steps, launch.endpoints, epoch, rank)
    line.send(Ready(epoch, rank, deployment.num_blocks, COLLECTIVES_PER_STEP, False, 0, 0))
    while step := line.receive():
        if not isinstance(step, Step):
            continue
        if pause:
            time.sleep(pause)
        masks = {index: segment.allowed for index, segment in enumerate(step.segments) if segment.allowed}
        if step.masks_follow:
            masks = next(each for each in iter(line.receive, None) if isinstance(each, Masks)).allowed
        sampled = tokens[step.id % 1024 :][: len(step.segments)]
        for index, mask in masks.items():
            sampled[index] = allowed_near(sampled[index], mask)
        checksums = step.summed_blocks + step.summed_states
        line.send(Result(epoch, rank, step.id, COLLECTIVES_PER_STEP, 0.0, 0, sampled, [], {}, {}, checksums))


def run_front():
    from rankguard.cli.main import main
    from rankguard.supervisor.keeper.local import LocalKeeper

    ranks = []

    async def start_rank(_keeper, job):
        launch = job.launch
        ranks.append(subprocess.Popen([sys.executable, __file__, "rank"], stdin=subprocess.PIPE, bufsize=0))
        ranks[-1].stdin.write(msgspec.json.encode(launch) + b"\n")
        return ranks[-1].pid

    real_call = LocalKeeper.call
    LocalKeeper._start_rank = start_rank
    LocalKeeper.call = lambda own, call: (
        asyncio.Event().wait() if isinstance(call, WaitForExit) else real_call(own, call)
    )
    return main()


if __name__ == "__main__":
    sys.exit(run_rank() if sys.argv[1:] == ["rank"] else run_front())
