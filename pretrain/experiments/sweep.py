"""A sweep file: grids over recipes, sizes, budgets, seeds and any other key."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError, field_validator

from data_pipeline.errors import UserError, unknown
from data_pipeline.manifest import fingerprint
from pretrain.experiments.comparison import applicable_keys
from pretrain.recipe.layers import Setting, flatten, read_toml
from pretrain.recipe.resolve import RunFlags
from pretrain.run_folder import RunFolder
from pretrain.settings import Count, Settings
from pretrain.shipped_files import shipped_folder

MAX_POINTS = 10_000
_SCALE_KEYS = {"size", "budget.flops", "budget.steps", "model.layers", "model.width"}
# Part of the scale if any table sets them together with it, and otherwise part of the method.
_FOLLOW_SCALE = {"model.heads", "model.mlp_width", "optimizer.lr", "batch.size"}


class SlurmSettings(Settings):
    """sbatch options for every point, and more for the points of one size."""

    gpus_per_node: Count = 8
    options: list[str] = []
    by_size: dict[str, list[str]] = {}


class SweepFile(Settings):
    out: str | None = None
    data: str | None = None
    ds_config: str = "auto"
    baseline: str | None = None
    set: dict[str, Any] = {}
    grid: list[dict[str, Any]]
    slurm: SlurmSettings = SlurmSettings()

    @field_validator("grid", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, dict) else value


@dataclass(frozen=True)
class Point:
    """One run. Points of one `method` differ only in scale and seed."""

    name: str
    method: str
    flags: RunFlags
    folder: RunFolder
    # The arguments of `pretrain eval RUN`, for `sweep report`.
    evaluations: list[str] = field(default_factory=list, compare=False)


@dataclass(frozen=True)
class Sweep:
    name: str
    out: Path
    points: list[Point]
    slurm: SlurmSettings
    baseline: str | None


def read_sweep(
    name: str,
    runs: Path,
    out: Path | None = None,
    data: Sequence[str] = (),
    site_data: str | None = None,
) -> Sweep:
    """A file, whose paths are relative to it, or a shipped sweep.

    `out` and `data` replace the file's. `runs` and `site_data` serve where it has none.
    """
    path = _find(name)
    try:
        file = SweepFile.model_validate(read_toml(path))
    except ValidationError as error:
        problem = error.errors()[-1]
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            known = [*SweepFile.model_fields, *(f"slurm.{k}" for k in SlurmSettings.model_fields)]
            raise UserError(f"{path}: {unknown('key', key, known)}") from None
        raise UserError(f"{path}: {key}: {problem['msg']}") from None

    def beside(value: str) -> str:
        is_file = value.endswith((".toml", ".json")) and (path.parent / value).exists()
        return str(path.parent / value) if is_file else value

    out = out or (path.parent / Path(file.out).expanduser() if file.out else runs / path.stem)
    data = data or ([str(path.parent / Path(file.data).expanduser())] if file.data else [])
    data = data or ([site_data] if site_data else [])
    points: dict[str, Point] = {}
    evaluations = [grid.pop("eval", []) for grid in file.grid]
    axes = [_axes(grid) for grid in file.grid]
    _check_counts(path, [math.prod(map(len, each.values())) for each in axes])
    grids = [list(_cells(each)) for each in axes]
    scale_keys = _scale_keys([cell for cells in grids for cell in cells])
    for cells, lines in zip(grids, evaluations, strict=True):
        lines = lines if isinstance(lines, list) else [lines]
        if not all(isinstance(line, str) for line in lines):
            raise UserError(f'{path}: eval takes tasks and flags, as in ["nll --loops 1 4"]')
        values = [_values(flatten(file.set)) | _values(cell) for cell in cells]
        bare = [
            RunFlags(beside(str(each.pop("recipe", "loopmdm"))), each.get("size"))
            for each in values
        ]
        for cell, own, flags, keys in zip(
            cells, values, bare, applicable_keys(bare, values), strict=True
        ):
            varied = {key: value for key, value in _values(cell).items() if key in keys}
            method = {key: varied[key] for key in varied.keys() - scale_keys}
            point = _label(flags.recipe, varied)
            settings = {key: Setting(own[key], str(path)) for key in own if key in keys}
            flags = RunFlags(
                flags.recipe, data=data, ds_config=beside(file.ds_config), settings=settings
            )
            new = Point(point, _label(flags.recipe, method), flags, RunFolder(out / point))
            if points.setdefault(point, new) != new:
                raise UserError(f"{path}: two different points would share the folder {point}")
            points[point].evaluations.extend(lines)
    return Sweep(path.stem, out, list(points.values()), file.slurm, file.baseline)


def _find(name: str) -> Path:
    path, shipped = (
        Path(name).expanduser(),
        {p.stem: p for p in shipped_folder("sweeps").glob("*.toml")},
    )
    if path.is_file():
        return path
    if path.parent not in (Path(), Path("sweeps")):
        raise UserError(f"the sweep file {name} does not exist")
    if path.stem not in shipped:
        raise unknown("sweep", name, shipped)
    return shipped[path.stem]


def _axes(grid: dict[str, Any]) -> dict[str, list[Any]]:
    return {
        axis: values if isinstance(values, list) else [values]
        for axis, values in flatten(grid).items()
    }


def _check_counts(path: Path, counts: Sequence[int]) -> None:
    for count in counts or [0]:
        if not 0 < count <= MAX_POINTS:
            raise UserError(f"{path}: a grid has {count:,} points; it needs 1 to {MAX_POINTS:,}")
    if sum(counts) > MAX_POINTS:
        raise UserError(
            f"{path}: its grids have {sum(counts):,} points together, over the limit of "
            f"{MAX_POINTS:,}; split it into several sweeps"
        )


def _cells(axes: dict[str, list[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(axes, cell, strict=True)) for cell in itertools.product(*axes.values()))


def _values(cell: dict[str, Any]) -> dict[str, Any]:
    """A table on an axis sets several keys together."""
    values: dict[str, Any] = {}
    for axis, value in cell.items():
        values |= flatten(value) if isinstance(value, dict) else {axis: value}
    return {"budget.flops" if key == "flops" else key: value for key, value in values.items()}


def _scale_keys(cells: Sequence[dict[str, Any]]) -> set[str]:
    """The keys in which the points of one method may differ."""
    tables = [_values({axis: value}).keys() for cell in cells for axis, value in cell.items()]
    following = [keys & _FOLLOW_SCALE for keys in tables if keys & _SCALE_KEYS]
    return _SCALE_KEYS.union(["seed"], *following)


def _label(recipe: str, values: dict[str, Any]) -> str:
    """A folder name that stays the same when an axis gains values."""

    def text(value: Any) -> str:
        if isinstance(value, float) and float(f"{value:g}") == value:
            return f"{value:g}".replace("e+", "e")
        return "-".join(map(text, value)) if isinstance(value, list) else str(value)

    pairs = sorted(values.items())
    label = ",".join(
        [Path(recipe).stem, *(f"{key.removeprefix('budget.')}={text(v)}" for key, v in pairs)]
    )
    safe = re.sub(r"[^\w.,=-]", "_", label, flags=re.ASCII)
    return safe if safe == label and len(label) <= 200 else f"{safe[:180]}-{fingerprint(label)}"
