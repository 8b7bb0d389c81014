"""Card memory that a file descriptor keeps alive, through the driver's virtual-memory calls. Never run on a GPU.

A mapping lasts as long as the process. Every function needs the card's context to be current.
"""

from typing import Any

import torch
from cuda.bindings import driver

from rankguard.runtime.device import Region

_AS_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def create(device: torch.device, size: int) -> Region:
    handle = _checked(driver.cuMemCreate(_rounded(device, size), _properties(device), 0))
    descriptor = int(_checked(driver.cuMemExportToShareableHandle(handle, _AS_DESCRIPTOR, 0)))
    return Region(_map(device, handle, size, writable=True), descriptor)


def attach(device: torch.device, descriptor: int, size: int, *, writable: bool) -> Region:
    handle = _checked(driver.cuMemImportFromShareableHandle(descriptor, _AS_DESCRIPTOR))
    return Region(_map(device, handle, size, writable=writable), descriptor)


def set_access(device: torch.device, address: int, size: int, *, writable: bool) -> None:
    access, flags = driver.CUmemAccessDesc(), driver.CUmemAccess_flags
    access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = device.index
    access.flags = flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE if writable else flags.CU_MEM_ACCESS_FLAGS_PROT_READ
    _checked(driver.cuMemSetAccess(address, _rounded(device, size), [access], 1))


def cuda_version() -> int:
    return int(_checked(driver.cuDriverGetVersion()))


def under_mps(device: torch.device) -> bool:
    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MPS_ENABLED
    # A driver older than CUDA 12.3 does not know the attribute, which leaves the matter to survey.py.
    status, enabled = driver.cuDeviceGetAttribute(attribute, device.index)
    return status == driver.CUresult.CUDA_SUCCESS and bool(enabled)


class _Bytes:
    """Lets torch see foreign memory as a tensor. torch refuses the interface's read-only flag, so it is never set."""

    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}


def _map(device: torch.device, handle: Any, size: int, *, writable: bool) -> torch.Tensor:
    rounded = _rounded(device, size)
    address = int(_checked(driver.cuMemAddressReserve(rounded, 0, 0, 0)))
    _checked(driver.cuMemMap(address, rounded, 0, handle, 0))
    _checked(driver.cuMemRelease(handle))  # The mapping and the descriptor hold the memory.
    set_access(device, address, size, writable=writable)
    data = torch.as_tensor(_Bytes(address, size), device=device)
    if data.data_ptr() != address:
        raise RuntimeError("torch copied the shared memory instead of using it in place")
    return data


def _properties(device: torch.device) -> Any:
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.requestedHandleTypes = _AS_DESCRIPTOR
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device.index
    return properties


def _rounded(device: torch.device, size: int) -> int:
    recommended = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
    unit = int(_checked(driver.cuMemGetAllocationGranularity(_properties(device), recommended)))
    return -(-size // unit) * unit


def _checked(answer: tuple[Any, ...]) -> Any:
    """A driver call answers with its status, and then its result if it has one."""
    status = answer[0]
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("the card is out of memory for the weights or the KV cache")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver answered {status.name}")
    return answer[-1]
