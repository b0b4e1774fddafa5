"""The keys of a sweep file. docs/clusters.md describes them."""

from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError, field_validator, model_validator

from data_pipeline.errors import UserError, unknown
from pretrain.recipe.precedence import read_toml
from pretrain.recipe.schema import Flops
from pretrain.recipe.shipped_files import shipped_folder
from pretrain.settings import Count, Settings


class SlurmSettings(Settings):
    """sbatch options for every point, and more for the points of one size."""

    gpus_per_node: Count = 8
    options: list[str] = []
    by_size: dict[str, list[str]] = {}


class Published(Settings):
    """A paper's figures, which the report shows after its table `beside`, for runs on `corpus`.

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
