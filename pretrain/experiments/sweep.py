"""A sweep file and its points: grids over recipes, sizes, budgets, seeds and any other key.

docs/clusters.md describes the keys of the file.
"""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError, field_validator, model_validator

from data_pipeline.errors import UserError, unknown
from data_pipeline.stored import fingerprint
from pretrain.experiments.comparison import applicable_keys
from pretrain.formats.run_folder import RunFolder
from pretrain.formats.settings import Count, Settings
from pretrain.recipe.precedence import Setting, assignment_layer, flatten, read_toml, shipped_folder
from pretrain.recipe.resolve import BUDGETS, RIVALS, RunFlags
from pretrain.recipe.schema import Flops

MAX_POINTS = 10_000
_SCALE_KEYS = {"size", *BUDGETS, "model.layers", "model.width"}
# Part of the scale if any table sets them together with it, and otherwise part of the method.
_FOLLOW_SCALE = {"model.heads", "model.kv_heads", "model.mlp_width", "batch.size"}
_TRIALS = {"seed", "optimizer.lr"}
MAY_VARY_IN_METHOD = _SCALE_KEYS | _FOLLOW_SCALE | _TRIALS


class SlurmSettings(Settings):
    """These are the sbatch options for every point, and more for the points of one size."""

    gpus_per_node: Count = 8
    options: list[str] = []
    by_size: dict[str, list[str]] = {}


class Published(Settings):
    """The report shows a paper's figures after its table `beside`, for runs on `corpus`.

    The runs must have the network of `size`, and the budget `flops` if that is given.
    """

    title: str
    corpus: str
    size: str = "170m"
    flops: Flops | None = None
    beside: str
    columns: list[str]
    rows: list[list[str]]

    @model_validator(mode="after")
    def _rectangular(self) -> Self:
        if any(len(row) != len(self.columns) for row in self.rows):
            raise ValueError("each row needs one cell for each column")
        return self


class SweepFile(Settings):
    out: str | None = None
    data: str | None = None
    ds_config: str = "auto"
    baseline: str | None = None
    share_trunk: bool = False
    unequal_budgets: bool = False
    set: dict[str, Any] = {}
    for_size: dict[str, dict[str, Any]] = {}
    grid: list[dict[str, Any]]
    slurm: SlurmSettings = SlurmSettings()
    published: list[Published] = []

    @field_validator("grid", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, dict) else value


def find_sweep(name: str) -> Path:
    path = Path(name).expanduser()
    shipped = {p.stem: p for p in shipped_folder("sweeps").glob("*.toml")}
    if path.is_file():
        return path
    if path.parent not in (Path(), Path("sweeps")):
        raise UserError(f"the sweep file {name} does not exist")
    if path.stem not in shipped:
        raise unknown("sweep", name, shipped)
    return shipped[path.stem]


def read_sweep_file(path: Path) -> SweepFile:
    try:
        return SweepFile.model_validate(read_toml(path))
    except ValidationError as error:
        problem = error.errors()[-1]
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            known = [*SweepFile.model_fields, *(f"slurm.{k}" for k in SlurmSettings.model_fields)]
            raise UserError(f"{path}: {unknown('key', key, known)}") from None
        raise UserError(f"{path}: {key}: {problem['msg']}") from None


@dataclass(frozen=True)
class Point:
    """A point is one run. Points of one `method` differ only in scale, seed and learning rate."""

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
    file: SweepFile


def read_sweep(
    name: str,
    runs: Path,
    out: Path | None = None,
    data: Sequence[str] = (),
    site_data: str | None = None,
    assignments: Sequence[str] = (),
    only: Sequence[str] = (),
    eval_flags: str = "",
) -> Sweep:
    """Read a file, whose paths are relative to it, or a shipped sweep.

    `out`, `data` and `assignments` replace the file's. `runs` and `site_data` serve where it has
    none. `only` has parts of the points' names, and `eval_flags` go at the end of each eval line.
    """
    path = find_sweep(name)
    file = read_sweep_file(path)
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
    all_cells = [cell for cells in grids for cell in cells]
    scale_keys = _scale_keys(all_cells)
    overrides = _values({key: each.value for key, each in assignment_layer(assignments).items()})
    replaced = _with_rivals(overrides)
    points: dict[str, Point] = {}
    # For each point, its name without --set.
    plain_names: dict[str, str] = {}
    for cells, lines in zip(grids, evaluations, strict=True):
        for flags, varied in _runs(path, file, cells, overrides=overrides, shared=shared):
            named = {key: varied[key] for key in varied.keys() - replaced}
            label = _label(flags.recipe, named)
            plain_name = _label(flags.recipe, varied)
            if plain_names.setdefault(label, plain_name) != plain_name:
                keys = " and ".join(sorted(replaced & set().union(*map(_values, all_cells))))
                raise UserError(
                    f"{path} varies {keys}, so --set would make several points the same"
                )
            point = Point(
                name=label,
                method=_label(flags.recipe, {key: named[key] for key in named.keys() - scale_keys}),
                flags=flags,
                folder=RunFolder(out / label),
            )
            if points.setdefault(label, point) != point:
                raise UserError(f"{path}: two different points would share the folder {label}")
            points[label].evaluations.extend(f"{line} {eval_flags}".strip() for line in lines)
    return Sweep(name=path.stem, out=out, points=_chosen(points, only), file=file)


def _chosen(points: dict[str, Point], only: Sequence[str]) -> list[Point]:
    """Return the points whose name has, between its commas, all the parts of any entry."""
    required = [set(entry.split(",")) for entry in only]
    parts = {name: set(name.split(",")) for name in points}
    for entry, own in zip(only, required, strict=True):
        if not any(own <= each for each in parts.values()):
            raise unknown("part of a point's name", entry, set().union(*parts.values()))
    return [
        point
        for name, point in points.items()
        if not only or any(own <= parts[name] for own in required)
    ]


def _with_rivals(keys: Iterable[str]) -> set[str]:
    """A budget in FLOPs replaces one in steps, and so on."""
    return {each for key in keys for each in (key, *RIVALS.get(key, ()))}


def _layered(*tables: dict[str, Any]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for table in tables:
        replaced = _with_rivals(table)
        merged = {key: merged[key] for key in merged if key not in replaced} | table
    return merged


def _beside(path: Path, value: str) -> str:
    """Return the path of a file that lies beside the sweep file, or else the value as it is."""
    is_file = value.endswith((".toml", ".json")) and (path.parent / value).exists()
    return str(path.parent / value) if is_file else value


def _evaluations(path: Path, given: Any) -> list[str]:
    lines = given if isinstance(given, list) else [given]
    if not all(isinstance(line, str) for line in lines):
        raise UserError(f'{path}: eval takes tasks and flags, as in ["nll --loops 1 4"]')
    return lines


def _runs(
    path: Path,
    file: SweepFile,
    cells: Sequence[dict[str, Any]],
    *,
    overrides: dict[str, Any],
    shared: RunFlags,
) -> Iterator[tuple[RunFlags, dict[str, Any]]]:
    """Yield each cell's run and its values that apply.

    Each of `set`, `for_size`, the cell and --set overrides those before it.
    """
    fixed = _values(flatten(file.set))
    values = []
    bare = []
    for cell in map(_values, cells):
        size = (fixed | cell | overrides).get("size")
        of_size = _values(flatten(file.for_size.get(str(size), {})))
        own = _layered(fixed, of_size, cell, overrides)
        recipe = _beside(path, str(own.pop("recipe", "loopmdm")))
        values.append(own)
        bare.append(RunFlags(recipe, size=size))
    applicable = applicable_keys(bare, values)
    for cell, own, flags, keys in zip(cells, values, bare, applicable, strict=True):
        data = shared.data
        if corpus := own.pop("corpus", None):
            data = [str(Path(folder, str(corpus))) for folder in data]
        settings = {key: Setting(own[key], str(path)) for key in own if key in keys}
        replaced = _with_rivals(overrides.keys() & keys)
        varied = {key: value for key, value in _values(cell).items() if key in keys | replaced}
        yield replace(shared, recipe=flags.recipe, data=data, settings=settings), varied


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
    """Return the keys in which the points of one method may differ."""
    tables = [_values({axis: value}).keys() for cell in cells for axis, value in cell.items()]
    following = [keys & _FOLLOW_SCALE for keys in tables if keys & _SCALE_KEYS]
    return _SCALE_KEYS.union(_TRIALS, *following)


def _label(recipe: str, values: dict[str, Any]) -> str:
    """Return a folder name that stays the same when an axis gains values."""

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
