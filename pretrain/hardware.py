"""Peak dense bf16 rates, from the makers' data sheets."""

H100_PEAK = 989e12

# The first name that is part of the device's decides.
_PEAKS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": H100_PEAK,
    "H200": H100_PEAK,
    "A100": 312e12,
}


def peak_flops(device_name: str) -> float | None:
    """None for a device that is not listed, or for a slice of one."""
    if "MIG" in device_name:
        return None
    return next((peak for name, peak in _PEAKS.items() if name in device_name), None)
