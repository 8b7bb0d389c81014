"""Launches for ranks that no front drives: those of `rankguard doctor`, the benchmarks and the tests."""

from rankguard.rpc.messages import Endpoints, LastingFaults, Launch
from rankguard.spec.deployment import Deployment


def standalone_launch(
    deployment: Deployment,
    rank: int = 0,
    device_ids: tuple[int, ...] = (0,),
    rendezvous_address: tuple[str, int] | None = None,
) -> Launch:
    return Launch(
        epoch=0,
        rank=rank,
        deployment=deployment,
        device_id=device_ids[rank],
        local_rank=rank,
        local_ranks=len(device_ids),
        shares_device=len(set(device_ids)) < len(device_ids),
        lasting_memory=False,
        memory_share=0.0,
        endpoints=Endpoints("", "", b"", b"", b""),
        rendezvous_address=rendezvous_address,
        heartbeat_seconds=0.0,
        faults=LastingFaults(),
    )
