"""What the zygote's children do: run a rank, or survey a device."""

import socket

import torch

from rankguard.kernels.cpu import backend
from rankguard.rpc import keeper
from rankguard.rpc.keeper import Descriptors, Job, Reply, StartRank, Survey
from rankguard.runtime.process import faults
from rankguard.runtime.process.rank import Rank, summarize
from rankguard.spec.deployment import DeviceReport
from rankguard.spec.layout_version import layout_version
from rankguard.spec.memory.host import host_report

LAYOUT_VERSION = layout_version()


def preload(job: Job) -> None:
    """Runs in the zygote, so that later forks find the work done."""
    if not isinstance(job, StartRank):
        return
    if job.launch.deployment.device == "cpu":
        backend.preload(job.launch.deployment)
    else:
        import rankguard.runtime.cuda.device  # noqa: F401


def run(job: Job, link: socket.socket, descriptors: Descriptors) -> None:
    torch.set_num_threads(1)
    if isinstance(job, StartRank):
        Rank(job.launch, link, descriptors).run(files_changed=job.layout_version != LAYOUT_VERSION)
    else:
        try:
            answer: DeviceReport | str = _survey(job)
        except Exception as error:
            answer = summarize(error)
        keeper.send(link, Reply.of(0, answer))


def _survey(job: Survey) -> DeviceReport:
    faults.check_device(lost=job.device_lost)
    if job.device == "cpu" or (job.device == "auto" and not torch.cuda.device_count()):
        return host_report()
    from rankguard.runtime.cuda.survey import survey

    return survey(job.device_id)
