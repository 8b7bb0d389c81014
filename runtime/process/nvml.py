"""The one process on each host that calls NVML, since a call can hang on a sick card. Never run on a GPU.

The process starts no CUDA. Its arguments are two descriptors from its keeper: the link and the lifeline. Each message
on the link is the UUID of another card to watch, as CUDA writes it.
"""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import msgpack

from rankguard.rpc.keeper import MAX_LOCAL_BYTES, STOP_SIGNALS
from rankguard.rpc.nvml import FromNvml, InitFailed, Sample, Sampled, ThrottleReason, XidSeen
from rankguard.runtime.process.zygote import hold_lifeline, name_process

try:
    import pynvml
except ImportError:
    pynvml = None

SAMPLE_SECONDS = 1.0
_WAIT_MILLISECONDS = 1000
_NO_INSTANCE = 0xFFFFFFFF  # The GPU instance of an Xid that concerns the whole card.

Send = Callable[[FromNvml], object]


class NvmlCard:
    """A card that is found by its UUID, because NVML numbers cards in its own order and ignores CUDA's variables."""

    def __init__(self, cuda_uuid: str) -> None:
        self._instance: int | None = None
        try:
            self._uuid = f"GPU-{cuda_uuid}"
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
        except pynvml.NVMLError_NotFound:
            # A MIG instance has no sensors or events of its own, so read the card that holds it.
            self._uuid = f"MIG-{cuda_uuid}"
            instance = pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
            self._instance = pynvml.nvmlDeviceGetGpuInstanceId(instance)
            self._handle = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance)
        self._name = pynvml.nvmlDeviceGetName(self._handle)
        self.events = None
        with suppress(pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission, pynvml.NVMLError_Unknown):
            events = pynvml.nvmlEventSetCreate()
            pynvml.nvmlDeviceRegisterEvents(self._handle, pynvml.nvmlEventTypeXidCriticalError, events)
            self.events = events

    def sample(self) -> Sample:
        """Raises NVMLError_GpuIsLost if the card has fallen off the bus."""
        # Older drivers have only the second call of each pair, which is now deprecated.
        temperature = self._query(pynvml.nvmlDeviceGetTemperatureV, pynvml.NVML_TEMPERATURE_GPU)
        if temperature is None:
            temperature = self._query(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU)
        reasons = self._query(pynvml.nvmlDeviceGetCurrentClocksEventReasons)
        if reasons is None:
            reasons = self._query(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        return Sample(
            name=self._name,
            uuid=self._uuid,
            temperature_celsius=temperature,
            sm_clock_mhz=self._query(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
            throttle_reasons=_throttle_reasons(reasons or 0),
            ecc_corrected=self._ecc_errors(pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
            ecc_uncorrected=self._ecc_errors(pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
        )

    def next_xid(self) -> int:
        """Waits for an Xid of this MIG instance, or of the whole card."""
        while True:
            try:
                event = pynvml.nvmlEventSetWait_v2(self.events, _WAIT_MILLISECONDS)
            except pynvml.NVMLError_Timeout:
                continue
            except pynvml.NVMLError:
                time.sleep(SAMPLE_SECONDS)  # The wait fails at once while any of the host's cards is lost.
                continue
            is_ours = self._instance is None or event.gpuInstanceId in (self._instance, _NO_INSTANCE)
            if is_ours and event.eventType == pynvml.nvmlEventTypeXidCriticalError:
                return int(event.eventData)

    def _ecc_errors(self, kind: int) -> int | None:
        return self._query(pynvml.nvmlDeviceGetTotalEccErrors, kind, pynvml.NVML_VOLATILE_ECC)

    def _query(self, function: Callable[..., int], *arguments: int) -> int | None:
        try:
            return function(self._handle, *arguments)
        except pynvml.NVMLError_GpuIsLost:
            raise
        except pynvml.NVMLError:
            return None


def _throttle_reasons(mask: int) -> list[ThrottleReason]:
    """An idle card lowers its clocks too, but that bit is no throttling."""
    bits: dict[ThrottleReason, int] = {
        "power_cap": pynvml.nvmlClocksEventReasonSwPowerCap,
        "thermal": pynvml.nvmlClocksEventReasonSwThermalSlowdown | pynvml.nvmlClocksEventReasonHwThermalSlowdown,
        "hardware_slowdown": pynvml.nvmlClocksEventReasonHwSlowdown,
        "power_brake": pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
        "sync_boost": pynvml.nvmlClocksEventReasonSyncBoost,
        "clock_setting": pynvml.nvmlClocksEventReasonApplicationsClocksSetting
        | pynvml.nvmlClocksEventReasonDisplayClockSetting,
    }
    return [reason for reason, bit in bits.items() if mask & bit]


def _send_samples(cuda_uuid: str, send: Send) -> None:
    """A card that cannot be found or is lost sends nothing, so its last sample grows stale."""
    card = None
    while True:
        with suppress(pynvml.NVMLError):
            if not card:
                card = NvmlCard(cuda_uuid)
                if card.events:
                    _start_thread(_send_xids, card, cuda_uuid, send)
            send(Sampled(cuda_uuid, time.monotonic(), card.sample()))
        time.sleep(SAMPLE_SECONDS)


def _send_xids(card: NvmlCard, cuda_uuid: str, send: Send) -> None:
    while True:
        code = card.next_xid()
        send(XidSeen(cuda_uuid, time.monotonic(), code))


def _start_thread(work: Callable[..., None], *arguments: Any) -> None:
    """Each card has two threads, so that a query that hangs holds up neither its Xids nor another card."""

    def run() -> None:
        try:
            work(*arguments)
        finally:
            os._exit(1)  # The keeper starts another process.

    threading.Thread(target=run, daemon=True).start()


def _init() -> InitFailed | None:
    if not pynvml:
        return InitFailed(None)
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return InitFailed(None if isinstance(error, pynvml.NVMLError_LibraryNotFound) else str(error))
    return None


def main(link_descriptor: int, lifeline: int) -> None:
    hold_lifeline(lifeline)
    signal.pthread_sigmask(signal.SIG_SETMASK, STOP_SIGNALS)
    name_process("rg-nvml")
    link = socket.socket(fileno=link_descriptor)

    def send(message: FromNvml) -> None:
        link.send(msgpack.encode(message))

    with suppress(ConnectionError):
        failure = _init()
        if failure:
            send(failure)
        # After a failure, wait to be killed: an exit with UUIDs unread would reset the link, ahead of that message.
        while cuda_uuid := link.recv(MAX_LOCAL_BYTES):
            if not failure:
                _start_thread(_send_samples, cuda_uuid.decode(), send)
    os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
