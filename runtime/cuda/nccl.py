"""How NCCL is set up, so that a rank outlives its peers' faults and leaves nothing behind when it is killed."""

import os
from contextlib import suppress
from pathlib import Path

from torch.cuda import nccl

from rankguard.rpc.messages import Launch
from rankguard.spec.kernel_choices import NVLS

# A rank must neither abort nor die over a peer's fault, whatever the environment says.
_WATCHDOG_OFF = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
}


def configure(launch: Launch) -> None:
    os.environ.pop("NCCL_ASYNC_ERROR_HANDLING", None)  # Ray sets it.
    os.environ.update(_WATCHDOG_OFF)
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # RAS listens on a fixed port, which the standby would share.
    if launch.deployment.kernels.replaces(NVLS):
        os.environ["NCCL_NVLS_ENABLE"] = "0"
    over_network = launch.local_ranks < len(launch.deployment.shards)
    if launch.shares_device:
        os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1", NCCL_NVLS_ENABLE="0")
        if nccl.version() < (2, 30):  # type: ignore[no-untyped-call]
            # Older versions refuse two ranks on a card unless they seem to be on different hosts.
            os.environ.update(NCCL_HOSTID=f"rankguard-rank-{launch.rank}", NCCL_IB_DISABLE="1")
            over_network = True
    if over_network:
        # All connections are then made at once, so that their files can be unlinked. On one host this would start a
        # network proxy for nothing, which takes 33 MiB of /dev/shm for each rank.
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")


def may_use_nvls(launch: Launch) -> bool:
    """Valid after `configure`. If true, a group that cannot connect is worth starting again without NVLS."""
    return len(launch.deployment.shards) > 1 and os.environ.get("NCCL_NVLS_ENABLE", "").strip() != "0"


def unlink_shared_memory() -> None:
    """Call this once every rank has joined. NCCL unlinks some files only at shutdown, and ranks end by SIGKILL."""
    if os.environ.get("NCCL_RUNTIME_CONNECT") != "0":
        return  # A peer may yet open one by its name.
    for mapping in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        if (path := mapping.split(maxsplit=5)[-1]).startswith("/dev/shm/nccl-"):
            with suppress(FileNotFoundError):
                Path(path).unlink()
