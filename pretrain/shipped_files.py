"""Where DeepSpeed configs, Slurm templates and sweeps lie: in the wheel, or in a checkout."""

from pathlib import Path


def shipped_folder(name: str) -> Path:
    package = Path(__file__).resolve().parent
    installed = package / "shipped" / name
    return installed if installed.is_dir() else package.parent / name
