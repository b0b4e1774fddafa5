"""The device that a process computes on: its set-up, its peak rate, and measuring it."""

import ctypes
import platform
import re
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import torch

DeviceChoice = Literal["auto", "cpu", "cuda"]

# Dense bf16 rates with float32 accumulation, from the makers' data sheets. The first name whose
# words are part of the device's decides.
_PEAKS = {
    "GB200": 2500e12,
    "B200": 2250e12,
    "H100 PCIe": 756e12,
    "H800 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "GH200": 989e12,
    "H800": 989e12,
    "A100": 312e12,
    "L40S": 362e12,
    "RTX 4090": 165.2e12,
    "MI300X": 1307.4e12,
}
# Slices of a GPU, and slower models that share a name.
_LESSER = re.compile(r"\b(MIG|Laptop|4090 D)\b")

# torch's allocator has an error class of its own. The libraries under it only have their words.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|(CUBLAS|HIPBLAS|CUDNN|CUSOLVER)_STATUS_\w*ALLOC"
    r"|Failed to CUDA (c|m|host )alloc",
    re.IGNORECASE,
)

# Options of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def prefers_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def inference_dtype(device: torch.device, name: str | None) -> torch.dtype:
    """Return the named type for a network's matmuls, or else the device's fast one."""
    if name is not None:
        return getattr(torch, name)
    return torch.bfloat16 if prefers_bf16(device) else torch.float32


def tokens_at_once(device: torch.device) -> int:
    """Enough to keep the device busy, in a pass that keeps no activations."""
    return 32768 if device.type == "cuda" else 8192


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, for a process that computes on the CPU.

    By default it hands each one back to the kernel, and the next step pays a page fault for every
    4 KiB of every large tensor.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise a lack of memory, as torch, CUDA, cuBLAS, cuDNN, NCCL or Python reports it."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """Time the work until the device has finished it."""
    wait = torch.get_device_module(device).synchronize
    wait(device)
    start = time.perf_counter()
    work()
    wait(device)
    return time.perf_counter() - start


def matmul_rate(device: torch.device, dtype: torch.dtype, seconds: float) -> float:
    """Return the FLOP/s that large square matmuls sustain for about this long."""
    side = 2048 if device.type == "cpu" else 8192
    at_once = 1 if device.type == "cpu" else 16
    left, right, out = torch.randn(3, side, side, device=device, dtype=dtype)

    def multiply() -> None:
        for _ in range(at_once):
            torch.mm(left, right.T, out=out)

    multiply()
    times = [seconds_of(multiply, device)]
    while sum(times) < seconds:
        times.append(seconds_of(multiply, device))
    return 2 * side**3 * at_once * len(times) / sum(times)


def peak_memory_bytes(device: torch.device) -> int:
    """Return the peak memory of the tensors on a GPU, or of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"


def peak_flops(name: str) -> float | None:
    """Return the peak FLOP/s for a `device_name`, or None if it is not listed."""
    if _LESSER.search(name):
        return None
    for listed, peak in _PEAKS.items():
        if re.search(rf"\b{listed}\b", name):
            return peak
    return None
