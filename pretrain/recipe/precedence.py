"""Settings come in layers of dotted keys, from shipped files, the user's files and flags."""

import shutil
import tomllib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from data_pipeline.console import value_of
from data_pipeline.errors import UserError, unknown
from pretrain.formats import upgrade

# The folder of each kind of shipped file.
SHIPPED = {
    "size": Path(__file__).with_name("sizes"),
    "preset": Path(__file__).with_name("presets"),
    "recipe": Path(__file__).with_name("methods"),
}
MAX_FILE_BYTES = 2**20
# The keys that name an earlier run.
STARTS = ("init_from", "continue_from")
# Every run's recipe.toml has these keys, and no person writes them all.
ALWAYS_STORED = (
    "size",
    "seed",
    "deterministic",
    "objective.kind",
    "model.width",
    "loop.start",
    "loop.layers",
    "loop.max",
    "batch.size",
    "optimizer.lr",
    "optimizer.eps",
    "ema.target",
    "validation.rows",
    "checkpoint.keep",
    "log.project",
    "engine.timeout_minutes",
)


class Setting(NamedTuple):
    """A value, where it comes from in the user's terms, and whether the user chose it."""

    value: Any
    origin: str
    explicit: bool = True


Layer = dict[str, Setting]


def layer_of(values: Mapping[str, Any], origin: str, *, explicit: bool) -> Layer:
    return {key: Setting(value, origin, explicit) for key, value in values.items()}


def read_settings_text(path: Path) -> str:
    """Read a small text file as editors save it: UTF-8 or UTF-16, with or without a BOM."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} is over 1 MiB, so it is not a settings file")
    content = path.read_bytes()
    try:
        text = content.decode(
            "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        )
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_settings_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None


def flatten(tables: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tables.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def shipped_names(kind: str) -> list[str]:
    return sorted(path.stem for path in SHIPPED[kind].glob("*.toml"))


def _shipped(kind: str, name: str) -> Path:
    if name not in shipped_names(kind):
        raise unknown(kind, name, shipped_names(kind))
    return SHIPPED[kind] / f"{name}.toml"


def size_layer(name: str, convention: str) -> Layer:
    values = flatten(read_toml(_shipped("size", name)))
    # A default budget that stands for a number of steps has a value in each convention.
    under_blocks = values.pop("budget.flops_under_blocks", values["budget.flops"])
    if convention == "blocks":
        values["budget.flops"] = under_blocks
    return layer_of(values, f"the size {name}", explicit=False)


def preset_layer(name: str, *, size: str, noise: str) -> Layer:
    tables = read_toml(_shipped("preset", name))
    by_size = tables.pop("for_size", {})
    of_noise = tables.pop("for_noise", {}).get(noise, {})
    tables.pop("for_scarce_data", None)
    values = flatten(tables)
    for sizes, own in by_size.items():
        if size in sizes.split():
            values |= flatten(own)
    values |= flatten(of_noise)
    return layer_of(values, f"the preset {name}", explicit=False)


def scarce_data_settings(preset: str, *, noise: str) -> dict[str, Any]:
    """Return the tables that a preset has for many epochs. Only a plan can tell that case."""
    if preset not in shipped_names("preset"):
        return {}
    by_noise = read_toml(_shipped("preset", preset)).get("for_scarce_data", {})
    return by_noise.get(noise, {})


def is_stored(keys: Collection[str]) -> bool:
    """Say whether these are a run's own settings, which are complete and take no defaults."""
    return "extends" not in keys and all(key in keys for key in ALWAYS_STORED)


def recipe_layers(name: str, base: Path = Path(), seen: tuple[Path, ...] = ()) -> list[Layer]:
    """Return the layer of a shipped recipe or a file, after all that it extends.

    A file extends `mdlm` by default, unless it is a run's own.
    """
    file = base / Path(name).expanduser()
    means_a_file = file.is_file() or bool(file.suffix) or "/" in name
    shipped = name in shipped_names("recipe") or not means_a_file
    if shipped:
        file = _shipped("recipe", name)
    elif not file.is_file():
        raise UserError(f"the recipe file {file} does not exist")
    if file.resolve() in seen:
        raise UserError(f"the recipe {file} extends itself; break the circle of `extends`")
    tables = read_toml(file)
    stored = is_stored(flatten(tables))
    values = {"name": file.stem} | flatten(upgrade.recipe(tables) if stored else tables)
    parent = values.pop("extends", None if shipped or stored else "mdlm")
    if isinstance(folders := values.get("data.folders"), list):
        values["data.folders"] = [str(file.parent / Path(str(f)).expanduser()) for f in folders]
    for key in STARTS:
        if isinstance(start := values.get(key), str):
            values[key] = str(file.parent / Path(start).expanduser())
    origin = f"the recipe {name}" if shipped else str(file)
    layer = layer_of(values, origin, explicit=not shipped)
    if parent is None:
        return [layer]
    inherited = recipe_layers(str(parent), file.parent, (*seen, file.resolve()))
    return [*inherited, layer]


def assignment_layer(assignments: Sequence[str]) -> Layer:
    """Return the layer of `--set KEY=VALUE` flags."""
    layer = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not key:
            raise UserError(f"--set takes KEY=VALUE, such as optimizer.lr=1e-3, not {assignment!r}")
        value = value_of(text)
        if key == "budget.flops":
            # A float would round a budget with more than 17 digits.
            value = text.strip("\"'")
        layer[key] = Setting(value, f"--set {assignment}")
    return layer


def data_layer(entries: Sequence[str]) -> Layer:
    """Return the layer of `--data DIR` flags, each of which may have a weight: DIR=WEIGHT."""
    if not entries:
        return {}
    folders = []
    weights = []
    for entry in entries:
        folder, equals, weight = entry.rpartition("=")
        weighted = equals and not Path(entry).expanduser().exists()
        folders.append(folder if weighted else entry)
        weights.append(weight if weighted else None)
    if len(entries) > 1 and None in weights:
        raise UserError("give each folder of a mixture a weight: --data web=3 --data books=1")
    values = {"data.folders": folders, "data.weights": weights if len(entries) > 1 else []}
    return layer_of(values, "--data", explicit=True)


def shipped_folder(name: str) -> Path:
    """Return the DeepSpeed configs, Slurm templates or sweeps of the wheel or the checkout."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "shipped" / name
    return installed if installed.is_dir() else package.parent / name


def copy_shipped_files(out: Path) -> Iterator[tuple[Path, bool]]:
    """Yield each file's place in `out`, and whether it is new. No file is overwritten."""
    for name in ("ds_configs", "slurm", "sweeps"):
        (out / name).mkdir(parents=True, exist_ok=True)
        for source in sorted(filter(Path.is_file, shipped_folder(name).iterdir())):
            copy = out / name / source.name
            is_new = not (copy.exists() or copy.is_symlink())
            if is_new:
                shutil.copyfile(source, copy)
            yield copy, is_new
