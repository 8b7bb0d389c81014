"""What the zygote's children do: run a rank, survey a device, or calibrate the kernels on it."""

import os
import socket

import torch

from rankguard.kernels.cpu import backend
from rankguard.rpc import keeper
from rankguard.rpc.keeper import Calibrate, Descriptors, Job, Reply, StartRank, Survey
from rankguard.runtime.process import faults
from rankguard.runtime.process.errors import summarize
from rankguard.runtime.process.rank import Rank
from rankguard.spec.deployment import DeviceReport
from rankguard.spec.kernel_choices import KernelChoices
from rankguard.spec.layout_version import layout_version
from rankguard.spec.memory.host import host_report

LAYOUT_VERSION = layout_version()


def preload(job: Job) -> None:
    """Runs in the zygote, so that later forks find the work done."""
    if isinstance(job, StartRank) and job.launch.deployment.device == "cpu":
        backend.preload(job.launch.deployment)
    elif not isinstance(job, Survey):
        import rankguard.runtime.cuda.device  # noqa: F401


def run(job: Job, link: socket.socket, descriptors: Descriptors) -> None:
    torch.set_num_threads(1)
    if isinstance(job, StartRank):
        Rank(job.launch, link, descriptors).run(files_changed=job.layout_version != LAYOUT_VERSION)
    else:
        try:
            answer: object = _survey(job) if isinstance(job, Survey) else _calibrate(job)
        except Exception as error:
            answer = summarize(error)
        keeper.send(link, Reply.of(0, answer))


def _survey(job: Survey) -> DeviceReport:
    faults.check_device(lost=job.device_lost)
    if job.device == "cpu" or (job.device == "auto" and not _sees_a_card()):
        return host_report()
    from rankguard.runtime.cuda.survey import survey

    return survey(job.device_id)


def _sees_a_card() -> bool:
    """Asks in a child: if NVML cannot tell, torch initializes CUDA to count, and the survey could then not fork."""
    if not (child := os.fork()):
        found = False
        try:
            found = torch.cuda.device_count() > 0
        finally:
            os._exit(found)
    return os.waitpid(child, 0)[1] != 0


def _calibrate(job: Calibrate) -> KernelChoices:
    from rankguard.runtime.cuda.calibration import calibrate

    return calibrate(job)
