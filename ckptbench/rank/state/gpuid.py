"""A GPU's UUID, which is the same for every process, whichever GPUs that one may see."""

import ctypes
import uuid

import torch


def uuid_of(index: int) -> str:
    properties = torch.cuda.get_device_properties(index)
    if hasattr(properties, "uuid"):  # Since torch 2.5.
        return str(properties.uuid)
    driver = ctypes.CDLL("libcuda.so.1")
    device, found = ctypes.c_int(), ctypes.create_string_buffer(16)
    error = driver.cuDeviceGet(ctypes.byref(device), index) or driver.cuDeviceGetUuid(found, device)
    if error:
        raise RuntimeError(f"the CUDA driver gives no UUID for GPU {index}: error {error}")
    return str(uuid.UUID(bytes=found.raw))
