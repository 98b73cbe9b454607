"""A torch.cuda.MemPool whose memory can be given back to the driver and mapped again, under its live tensors."""

import ctypes

import numpy as np
import torch
from cuda.bindings import driver as cu
from kit import ANY, rt

_PLACE = cu.CUmemAllocationProp()
_PLACE.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
_PLACE.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
_ACCESS = cu.CUmemAccessDesc()
_ACCESS.location.type = _PLACE.location.type
_ACCESS.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
_sizes, _saved = {}, {}


def _map(address, size):
    _, handle = cu.cuMemCreate(size, _PLACE, 0)
    cu.cuMemMap(address, size, 0, handle, 0)
    cu.cuMemSetAccess(address, size, [_ACCESS], 1)
    cu.cuMemRelease(handle)


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
def _allocate(size, device, stream):
    address = int(cu.cuMemAddressReserve(size, 0, 0, 0)[1])
    _map(address, size)
    _sizes[address] = size
    return address


def sleep():
    torch.cuda.synchronize()
    for address, size in _sizes.items():
        _saved[address] = np.empty(size, np.uint8)
        rt.memcpy(_saved[address].ctypes.data, address, size, ANY)
        cu.cuMemUnmap(address, size)


def wake():
    for address, size in _sizes.items():
        _map(address, size)
        rt.memcpy(address, _saved[address].ctypes.data, size, ANY)


torch.cuda.init()
# The slabs stay until the process ends, so their free is a function that does no harm.
_functions = (ctypes.cast(function, ctypes.c_void_p).value for function in (_allocate, ctypes.CDLL(None).getpid))
_allocator = torch._C._cuda_customAllocator(*_functions)
pool = torch.cuda.MemPool(_allocator)
