"""Where DeepSpeed configs, Slurm templates and sweeps lie: in the wheel, or in a checkout."""

import shutil
from collections.abc import Iterator
from pathlib import Path


def shipped_folder(name: str) -> Path:
    package = Path(__file__).resolve().parents[1]
    installed = package / "shipped" / name
    return installed if installed.is_dir() else package.parent / name


def copy_shipped_files(out: Path) -> Iterator[tuple[Path, bool]]:
    """Yields each file's place in `out`, and whether it is new. None is overwritten."""
    for name in ("ds_configs", "slurm", "sweeps"):
        (out / name).mkdir(parents=True, exist_ok=True)
        for source in sorted(filter(Path.is_file, shipped_folder(name).iterdir())):
            copy = out / name / source.name
            is_new = not (copy.exists() or copy.is_symlink())
            if is_new:
                shutil.copyfile(source, copy)
            yield copy, is_new
