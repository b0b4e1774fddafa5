"""Peak dense bf16 rates with float32 accumulation, from the makers' data sheets."""

import re

H100_PEAK = 989e12
USUAL_GPU_BYTES = 80e9
# One 200 Gb/s link for each GPU, in GB a second.
USUAL_BANDWIDTH = 25.0

# The first name whose words are part of the device's decides.
_PEAKS = {
    "GB200": 2500e12,
    "B200": 2250e12,
    "H100 PCIe": 756e12,
    "H800 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": H100_PEAK,
    "H200": H100_PEAK,
    "GH200": H100_PEAK,
    "H800": H100_PEAK,
    "A100": 312e12,
    "L40S": 362e12,
    "RTX 4090": 165.2e12,
    "MI300X": 1307.4e12,
}
# Slices of a GPU, and slower models that share a name.
_LESSER = re.compile(r"\b(MIG|Laptop|4090 D)\b")


def peak_flops(device_name: str) -> float | None:
    """None for a device that is not listed."""
    if _LESSER.search(device_name):
        return None
    matching = (peak for name, peak in _PEAKS.items() if re.search(rf"\b{name}\b", device_name))
    return next(matching, None)
