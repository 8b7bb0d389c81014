"""The device that `rankguard plan` plans for, found without torch."""

import os
import subprocess

from msgspec.structs import replace

from rankguard.spec.deployment import DeviceReport
from rankguard.spec.errors import SetupError
from rankguard.spec.memory.host import host_report
from rankguard.spec.settings.schema import Settings
from rankguard.spec.units import format_bytes, parse_size

_QUERY = [
    "nvidia-smi",
    "--query-gpu=index,uuid,memory.total,memory.free,compute_cap,name",
    "--format=csv,noheader,nounits",
]


def planned_device(settings: Settings, stated_memory: str | None) -> DeviceReport:
    """Among several cards, the one with the least free memory, which sets the capacity."""
    if stated_memory is not None:
        size = _memory_size(stated_memory)
        host = DeviceReport(kind="cpu", name=f"a host of {format_bytes(size)}", total_bytes=size, free_bytes=size)
        card = replace(host, kind="cuda", name=f"a card of {format_bytes(size)}", has_fp8=True)
        return host if settings.device == "cpu" else card
    cards = [] if settings.device == "cpu" else _visible_cards()
    if not cards and settings.device != "cuda":
        return host_report()
    if not cards:
        raise SetupError("nvidia-smi reports no card here; give a card's size, such as --device-memory 40GiB")
    # Cards that the plan needs and this host lacks are taken to be like those it has.
    chosen = [
        card
        for index, card in enumerate(cards)
        if index in (settings.device_ids or range(settings.tensor_parallel_size))
    ]
    return min(chosen or cards, key=lambda card: card.free_bytes)


def _memory_size(text: str) -> int:
    try:
        if 2**20 <= (size := parse_size(text.strip())) < 2**60:
            return size
    except ValueError:
        pass
    raise SetupError(f"--device-memory must be a size with its unit, such as 40GiB, not {text!r}")


def _visible_cards() -> list[DeviceReport]:
    try:
        lines = subprocess.run(_QUERY, capture_output=True, text=True, timeout=20, check=True).stdout.splitlines()
        cards = [_card(line) for line in lines]
    except (OSError, subprocess.SubprocessError, ValueError):
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [card for _, _, card in cards]
    names = [name.strip() for name in visible.split(",") if name.strip()]
    return [card for name in names for index, uuid, card in cards if name == index or uuid.startswith(name)]


def _card(line: str) -> tuple[str, str, DeviceReport]:
    index, uuid, total, free, capability, name = (part.strip() for part in line.split(",", 5))
    total_bytes, free_bytes, has_fp8 = int(total) << 20, int(free) << 20, float(capability) >= 8.9
    return (
        index,
        uuid,
        DeviceReport(kind="cuda", name=name, total_bytes=total_bytes, free_bytes=free_bytes, has_fp8=has_fp8),
    )
