"""A user's DeepSpeed JSON: its concrete values become settings, and its "auto" is filled in."""

import copy
import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import hjson

from data_pipeline.errors import UserError
from pretrain.recipe.deepspeed_keys import SCHEDULERS, SETTINGS, check_keys, quote
from pretrain.recipe.precedence import Layer, Setting, flatten, read_settings_text, shipped_folder
from pretrain.recipe.schema import Recipe

logger = logging.getLogger(__name__)

STAGES = (1, 2, 3)
# The most tokens in a CPU's automatic micro-batch.
_CPU_MICRO_TOKENS = 16384


@dataclass(frozen=True)
class BatchSplit:
    """batch.size = ranks * accumulation * micro."""

    ranks: int
    accumulation: int
    micro: int


def split_batch(recipe: Recipe, ranks: int) -> BatchSplit:
    """Return the split that a CPU would try first, or refuse a batch that cannot be split."""
    return batch_splits(recipe, ranks, "cpu")[-1]


def batch_splits(recipe: Recipe, ranks: int, device_type: str) -> list[BatchSplit]:
    """List the splits that the recipe allows, with the smallest micro-batch first."""
    if recipe.teacher is not None:
        split_batch(recipe.teacher, ranks)
    batch = recipe.batch
    given = {"batch.micro": batch.micro, "batch.accumulation": batch.accumulation}
    unit = ranks * (batch.micro or 1) * (batch.accumulation or 1)
    if batch.size % unit or (batch.micro and batch.accumulation and batch.size != unit):
        factors = ["1 rank" if ranks == 1 else f"{ranks} ranks"]
        factors += [f"{key} = {value}" for key, value in given.items() if value]
        raise UserError(
            f"batch.size = {batch.size} cannot be shared by {' with '.join(factors)}; "
            f"make it a multiple of {unit}, or change the others"
        )
    rows = batch.size // ranks
    tokens = batch.micro_tokens or (_CPU_MICRO_TOKENS if device_type == "cpu" else None)
    most = rows if tokens is None else max(1, tokens // recipe.model.length)
    if batch.micro:
        sizes = [batch.micro]
    elif batch.accumulation:
        sizes = [rows // batch.accumulation]
    else:
        sizes = [size for size in range(1, min(rows, most) + 1) if rows % size == 0]
    return [BatchSplit(ranks=ranks, accumulation=rows // size, micro=size) for size in sizes]


@dataclass(frozen=True)
class DeepSpeedFile:
    """`content` has no "auto", which means the same as an absent key, except for the stage.

    `reduces_once` is whether ZeRO-2 may hold a step's whole gradient on each rank.
    """

    name: str
    content: dict[str, Any]
    reduces_once: bool = False

    @classmethod
    def read(cls, name: str) -> "DeepSpeedFile":
        """Read a file, or a shipped config by a name such as zero2 or ds_configs/zero2.json."""
        path = Path(name).expanduser()
        if not path.is_file() and path.parent in (Path(), Path("ds_configs")):
            path = shipped_folder("ds_configs") / f"{path.name.removesuffix('.json')}.json"
        if not path.is_file():
            raise UserError(
                f"the DeepSpeed config {name} does not exist; give a file, or one of zero1, "
                "zero2, zero3 and auto"
            )
        content = _parse(path)
        check_keys(content, name)
        concrete = _without_auto(content)
        zero = content.get("zero_optimization")
        if isinstance(zero, dict) and zero.get("stage") == "auto":
            concrete["zero_optimization"]["stage"] = "auto"
        return cls(name, concrete)

    @property
    def stages(self) -> tuple[int, ...]:
        """A run may use these. Stage 0 runs as 1, with the same updates in less memory."""
        stage = self.content.get("zero_optimization", {}).get("stage", 1)
        return STAGES if stage == "auto" else (max(1, int(stage)),)

    @property
    def stage(self) -> int:
        (stage,) = self.stages
        return stage

    def at_stage(self, stage: int) -> "DeepSpeedFile":
        """Replace "auto", with the settings that the shipped file of that stage has."""
        if len(self.stages) == 1:
            return self
        zero = {"overlap_comm": stage > 1} | self.content["zero_optimization"] | {"stage": stage}
        return replace(self, content=self.content | {"zero_optimization": zero})

    def variants(self, recipe: Recipe) -> list["DeepSpeedFile"]:
        """List the ways to hold the gradients that the recipe allows too, the leanest last."""
        asked = recipe.engine.reduce_once
        variants = []
        for stage in self.stages:
            ways = [stage == 1]
            if stage == 2 and asked is not None:
                ways = [asked]
            elif stage == 2 and 1 not in self.stages:
                # That takes the memory of stage 1, so it is no second choice after that.
                ways = [True, False]
            variants += [replace(self.at_stage(stage), reduces_once=way) for way in ways]
        return variants

    @property
    def sums_on_each_rank(self) -> bool:
        """The trainer adds up the micro-batches itself, and ZeRO sees one gradient a step."""
        return self.stage == 1 or (self.stage == 2 and self.reduces_once)

    def layer(self, ranks: int) -> Layer:
        flat = flatten(self.content)
        layer = Layer()
        for path, key in SETTINGS.items():
            if path not in flat:
                continue
            setting = Setting(flat[path], quote(self.name, path, flat[path]))
            if key not in layer:
                layer[key] = setting
            elif layer[key].value != setting.value:
                raise UserError(f"{layer[key].origin} contradicts {setting.origin}; keep one")
        if scheduler := flat.get("scheduler.type"):
            origin = quote(self.name, "scheduler.type", scheduler)
            layer |= {key: Setting(value, origin) for key, value in SCHEDULERS[scheduler].items()}
        factors = [layer[key] for key in ("batch.micro", "batch.accumulation") if key in layer]
        if "batch.size" not in layer and [type(factor.value) for factor in factors] == [int, int]:
            size = factors[0].value * factors[1].value * ranks
            origin = f"{factors[0].origin} with {factors[1].origin}, a batch of {size} here"
            layer["batch.size"] = Setting(size, origin)
        return layer

    def precision(self, *, bf16_device: bool) -> str:
        if self.content.get("bf16", {}).get("enabled", bf16_device):
            return "bfloat16"
        flat = flatten(self.content)
        for key in ("communication_data_type", "data_types.grad_accum_dtype"):
            if flat.get(key) == "bf16":
                raise UserError(
                    f"{quote(self.name, key, flat[key])} does not fit a run in float32; "
                    'use "fp32" or "auto"'
                )
        return "float32"

    def filled(
        self,
        recipe: Recipe,
        split: BatchSplit,
        precision: str,
        parameters: int,
        *,
        compiled: bool = False,
    ) -> dict[str, Any]:
        """Return the config for DeepSpeed. The optimizer and its schedule are the trainer's."""
        config = copy.deepcopy(self.content)
        for table in ("optimizer", "scheduler", "fp16"):
            config.pop(table, None)
        checkpointing = config.pop("activation_checkpointing", None)
        if checkpointing and not recipe.engine.activation_checkpointing:
            logger.warning(
                '"activation_checkpointing" in %s only tunes a checkpointing that is not used '
                "here; to recompute activations, pass --set engine.activation_checkpointing=true",
                self.name,
            )
        config.update(
            train_batch_size=recipe.batch.size,
            train_micro_batch_size_per_gpu=split.micro,
            gradient_accumulation_steps=split.accumulation,
            gradient_clipping=recipe.optimizer.clip,
            # DeepSpeed's own CPU optimizer would need a compiler.
            zero_force_ds_cpu_optimizer=False,
        )
        # Its own timer would wait for the device around every step.
        config.setdefault("timers", {"throughput": {"enabled": False}})
        config.setdefault("bf16", {})["enabled"] = precision == "bfloat16"
        if self.sums_on_each_rank:
            # At stage 1 a float32 sum would bring DeepSpeed's BF16_Optimizer, which reduces without
            # buckets, in 6 more bytes a parameter.
            config.pop("data_types", None)
        elif precision == "bfloat16":
            # Summed in bf16, 128 micro-gradients come out several percent wrong.
            config.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
        zero = config.setdefault("zero_optimization", {})
        if zero.get("stage") == 0:
            logger.info("ZeRO stage 0 runs as stage 1, which makes the same updates in less memory")
        zero["stage"] = self.stage
        if zero.pop("round_robin_gradients", False):
            # DeepSpeed then tells wrong places for the weights, which would scramble a checkpoint.
            logger.warning('"round_robin_gradients" in %s is turned off', self.name)
        if compiled:
            # That stand-in for F.linear would cut up every compiled block.
            zero["memory_efficient_linear"] = False
        if split.ranks == 1:
            # There is nothing to overlap, and it would wait for the device in each micro-batch.
            zero["overlap_comm"] = False
        zero.setdefault("reduce_bucket_size", bucket_elements(parameters))
        zero.setdefault("allgather_bucket_size", bucket_elements(parameters))
        return config


def bucket_elements(parameters: int) -> int:
    """Several buckets let the reduction overlap the backward pass, but small ones are slow."""
    quarter_or_more = max(parameters // 4, 2**25)
    elements = min(quarter_or_more, 2**27, parameters)
    return math.ceil(elements / 1024) * 1024


def _parse(path: Path) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise UserError(f'{path} has the key "{repeated[0]}" twice; keep one')
        return dict(pairs)

    text = read_settings_text(path)
    try:
        # DeepSpeed itself reads Hjson, so people's files have comments and trailing commas.
        content = hjson.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError, IndexError, OverflowError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict) or "{" not in text:
        raise UserError(f"{path} should hold a JSON object, {{...}}")
    if "bfloat16" in content and "bf16" not in content:
        content["bf16"] = content.pop("bfloat16")
    return content


def _without_auto(table: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in table.items()
        if value not in ("auto", None)
    }
