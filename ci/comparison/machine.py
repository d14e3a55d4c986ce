"""Describes the hardware that the figures come from."""

import ctypes
import os
import platform
from pathlib import Path


def cpu() -> str:
    """The processor, and how many of its CPUs we may use."""
    lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {len(os.sched_getaffinity(0))} CPUs"


def gpu() -> str | None:
    """The first CUDA device, which both ranks use. Asking makes no context on it."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    name, version = ctypes.create_string_buffer(256), ctypes.c_int()
    if cuda.cuInit(0) or cuda.cuDeviceGetName(name, len(name), 0):
        return None
    cuda.cuDriverGetVersion(ctypes.byref(version))
    major, minor = version.value // 1000, version.value % 1000 // 10
    return f"one {name.value.decode()} for both ranks, CUDA {major}.{minor} driver"
