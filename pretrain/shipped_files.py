"""Where the DeepSpeed configs and Slurm templates lie: in the wheel, or in a checkout's root."""

from pathlib import Path


def shipped_folder(name: str) -> Path:
    package = Path(__file__).resolve().parent
    installed = package / "shipped" / name
    return installed if installed.is_dir() else package.parent / name
