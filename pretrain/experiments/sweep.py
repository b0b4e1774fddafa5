"""A sweep file: grids over recipes, sizes, budgets, seeds and any other key."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError, field_validator

from data_pipeline.errors import UserError, unknown
from data_pipeline.manifest import fingerprint
from pretrain.experiments.comparison import applicable_keys
from pretrain.formats.run_folder import RunFolder
from pretrain.recipe.precedence import Setting, assignment_layer, flatten, read_toml
from pretrain.recipe.resolve import RunFlags
from pretrain.recipe.shipped_files import shipped_folder
from pretrain.settings import Count, Settings

MAX_POINTS = 10_000
_BUDGET_KEYS = {"budget.flops", "budget.steps"}
_SCALE_KEYS = {"size", *_BUDGET_KEYS, "model.layers", "model.width"}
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
    assignments: Sequence[str] = (),
) -> Sweep:
    """A file, whose paths are relative to it, or a shipped sweep.

    `out`, `data` and `assignments` replace the file's. `runs` and `site_data` serve where it has
    none.
    """
    path = _find(name)
    file = _read_file(path)
    if out is None:
        out = path.parent / Path(file.out).expanduser() if file.out else runs / path.stem
    if not data and file.data:
        data = [str(path.parent / Path(file.data).expanduser())]
    if not data and site_data:
        data = [site_data]
    shared = RunFlags(data=data, ds_config=_beside(path, file.ds_config))

    evaluations = [_evaluations(path, grid.pop("eval", [])) for grid in file.grid]
    axes = [_axes(grid) for grid in file.grid]
    _check_counts(path, [math.prod(map(len, each.values())) for each in axes])
    grids = [list(_cells(each)) for each in axes]
    scale_keys = _scale_keys([cell for cells in grids for cell in cells])
    overrides = _values({key: each.value for key, each in assignment_layer(assignments).items()})
    for key in overrides:
        if any(key in _values(cell) for cells in grids for cell in cells):
            raise UserError(f"{path} varies {key}, so --set would make several points the same")
    fixed = _values(flatten(file.set))
    if overrides.keys() & _BUDGET_KEYS:
        fixed = {key: value for key, value in fixed.items() if key not in _BUDGET_KEYS}
    points: dict[str, Point] = {}
    for cells, lines in zip(grids, evaluations, strict=True):
        for flags, varied in _runs(path, cells, fixed=fixed | overrides, shared=shared):
            label = _label(flags.recipe, varied)
            of_method = {key: varied[key] for key in varied.keys() - scale_keys}
            point = Point(
                name=label,
                method=_label(flags.recipe, of_method),
                flags=flags,
                folder=RunFolder(out / label),
            )
            if points.setdefault(label, point) != point:
                raise UserError(f"{path}: two different points would share the folder {label}")
            points[label].evaluations.extend(lines)
    return Sweep(
        name=path.stem,
        out=out,
        points=list(points.values()),
        slurm=file.slurm,
        baseline=file.baseline,
    )


def _read_file(path: Path) -> SweepFile:
    try:
        return SweepFile.model_validate(read_toml(path))
    except ValidationError as error:
        problem = error.errors()[-1]
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            known = [*SweepFile.model_fields, *(f"slurm.{k}" for k in SlurmSettings.model_fields)]
            raise UserError(f"{path}: {unknown('key', key, known)}") from None
        raise UserError(f"{path}: {key}: {problem['msg']}") from None


def _beside(path: Path, value: str) -> str:
    """A file that lies beside the sweep file, or else the value as it is."""
    is_file = value.endswith((".toml", ".json")) and (path.parent / value).exists()
    return str(path.parent / value) if is_file else value


def _evaluations(path: Path, given: Any) -> list[str]:
    lines = given if isinstance(given, list) else [given]
    if not all(isinstance(line, str) for line in lines):
        raise UserError(f'{path}: eval takes tasks and flags, as in ["nll --loops 1 4"]')
    return lines


def _runs(
    path: Path, cells: Sequence[dict[str, Any]], *, fixed: dict[str, Any], shared: RunFlags
) -> Iterator[tuple[RunFlags, dict[str, Any]]]:
    """For each cell of one grid: its run, and those of the cell's values that apply to it."""
    values = [fixed | _values(cell) for cell in cells]
    bare = []
    for own in values:
        recipe = _beside(path, str(own.pop("recipe", "loopmdm")))
        bare.append(RunFlags(recipe, size=own.get("size")))
    applicable = applicable_keys(bare, values)
    for cell, own, flags, keys in zip(cells, values, bare, applicable, strict=True):
        settings = {key: Setting(own[key], str(path)) for key in own if key in keys}
        varied = {key: value for key, value in _values(cell).items() if key in keys}
        yield replace(shared, recipe=flags.recipe, settings=settings), varied


def _find(name: str) -> Path:
    path = Path(name).expanduser()
    shipped = {p.stem: p for p in shipped_folder("sweeps").glob("*.toml")}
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

    parts = [Path(recipe).stem]
    for key, value in sorted(values.items()):
        parts.append(f"{key.removeprefix('budget.')}={text(value)}")
    label = ",".join(parts)
    safe = re.sub(r"[^\w.,=-]", "_", label, flags=re.ASCII)
    if safe == label and len(label) <= 200:
        return label
    return f"{safe[:180]}-{fingerprint(label)}"
