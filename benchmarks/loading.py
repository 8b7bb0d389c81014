"""The time that one rank takes to load its weights on one core, and the memory that it needs beyond them.

python -m benchmarks.loading [MODEL] [-tp 2] [other settings]
"""

import resource
import sys
import time

import psutil
import torch

from rankguard.cli.options import Parser, add_settings, read_settings
from rankguard.kernels.cpu.packing import CpuPacking
from rankguard.runtime.weights.loader import load_weights
from rankguard.spec.checkpoint.reader import open_checkpoint
from rankguard.spec.memory.host import host_report
from rankguard.spec.memory.plan import deploy
from rankguard.spec.units import format_bytes
from tests.models.in_process import HostDevice
from tests.support.server import REAL_MODEL


def main() -> None:
    parser = Parser(description=__doc__)
    add_settings(parser)
    settings = read_settings(parser.parse_args(sys.argv[1:] or [REAL_MODEL]))
    ranks = settings.tensor_parallel_size
    deployment = deploy(settings, open_checkpoint(settings, weights=True), host_report(), ranks, ranks)
    torch.set_num_threads(1)
    before, began, computing = psutil.Process().memory_info().rss, time.monotonic(), time.process_time()
    _, region = load_weights(deployment, 0, HostDevice(CpuPacking(deployment.dtype)), None, lambda share: None)
    seconds, computing = time.monotonic() - began, time.process_time() - computing
    beyond = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before - len(region.data)
    print(f"rank 0 of {ranks}: {format_bytes(len(region.data))} in {seconds:.2f} s ({computing:.2f} s of CPU time)")
    print(f"peak memory beyond them: {format_bytes(beyond)}")


if __name__ == "__main__":
    main()
