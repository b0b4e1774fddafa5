"""A user's DeepSpeed JSON: its concrete values become settings, and its "auto" is filled in."""

import copy
import difflib
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_pipeline.errors import UserError
from pretrain.recipe.layers import Layer, Setting, flatten, read_settings_text
from pretrain.recipe.schema import Recipe
from pretrain.shipped_files import shipped_folder

logger = logging.getLogger(__name__)

_SETTINGS = {
    "train_batch_size": "batch.size",
    "train_micro_batch_size_per_gpu": "batch.micro",
    "gradient_accumulation_steps": "batch.accumulation",
    "gradient_clipping": "optimizer.clip",
    "optimizer.params.lr": "optimizer.lr",
    "optimizer.params.betas": "optimizer.betas",
    "optimizer.params.eps": "optimizer.eps",
    "optimizer.params.weight_decay": "optimizer.weight_decay",
    "scheduler.params.warmup_max_lr": "optimizer.lr",
    "scheduler.params.warmup_num_steps": "optimizer.warmup_steps",
    "scheduler.params.total_num_steps": "budget.steps",
    "scheduler.params.cos_min_ratio": "optimizer.final_lr_ratio",
}
_SCHEDULERS: dict[str, dict[str, Any]] = {
    "WarmupLR": {"optimizer.schedule": "constant"},
    "WarmupCosineLR": {"optimizer.schedule": "cosine"},
    "WarmupDecayLR": {"optimizer.schedule": "wsd", "optimizer.decay": 1.0},
}
# Any other value of these keys asks for something that this trainer does not do.
_ACCEPTED: dict[str, list[Any]] = {
    "optimizer.type": ["AdamW", "Adam", "adamw", "adam"],
    "optimizer.params.adam_w_mode": [True],
    "optimizer.params.bias_correction": [True],
    "optimizer.params.torch_adam": [True, False],
    "scheduler.type": list(_SCHEDULERS),
    "scheduler.params.warmup_min_lr": [0],
    "scheduler.params.warmup_min_ratio": [0],
    "scheduler.params.warmup_type": ["linear"],
    "scheduler.params.last_batch_iteration": [-1],
    "zero_optimization.stage": [0, 1, 2, 3],
    "zero_optimization.offload_optimizer.device": ["none", "cpu"],
    "zero_optimization.offload_optimizer.ratio": [1],
    "zero_optimization.offload_param.device": ["none", "cpu"],
    "zero_optimization.mics_shard_size": [-1],
    "zero_optimization.compute_grad_norm": [True],
    "bf16.enabled": [True, False],
    "bf16.check_grad_overflow": [True],
    "bf16.bf16_master_weights_and_grads": [False],
    "fp16.enabled": [True, False],
    "fp16.fp16_master_weights_and_grads": [False],
    "tensor_parallel.autotp_size": [0, 1],
    "sequence_parallel_size": [1],
    "managed_gradient_accumulation": [True],
    "checkpoint.load_universal": [False],
}
_TABLES = ("zero_optimization", "optimizer", "scheduler", "bf16", "fp16", "data_types")


@dataclass(frozen=True)
class BatchSplit:
    """batch.size = ranks * accumulation * micro."""

    ranks: int
    accumulation: int
    micro: int


def split_batch(recipe: Recipe, ranks: int) -> BatchSplit:
    if recipe.teacher is not None:
        split_batch(recipe.teacher, ranks)
    batch = recipe.batch
    given = {"batch.micro": batch.micro, "batch.accumulation": batch.accumulation}
    unit = ranks * (batch.micro or 1) * (batch.accumulation or 1)
    if batch.size % unit or (batch.micro and batch.accumulation and batch.size != unit):
        factors = [f"{ranks} rank{'s' * (ranks > 1)}"]
        factors += [f"{key} = {value}" for key, value in given.items() if value]
        raise UserError(
            f"batch.size = {batch.size} cannot be shared by {' with '.join(factors)}; "
            f"make it a multiple of {unit}, or change the others"
        )
    rows = batch.size // ranks
    most = max(1, batch.micro_tokens // recipe.model.length)
    micro = batch.micro or (
        rows // batch.accumulation
        if batch.accumulation
        else max(size for size in range(1, min(rows, most) + 1) if rows % size == 0)
    )
    return BatchSplit(ranks, rows // micro, micro)


@dataclass(frozen=True)
class DeepSpeedFile:
    """`content` holds only the concrete values: "auto" means the same as an absent key."""

    name: str
    content: dict[str, Any]

    @classmethod
    def read(cls, name: str) -> "DeepSpeedFile":
        """Read a file, or a shipped config by a name such as zero2 or ds_configs/zero2.json."""
        path = Path(name).expanduser()
        if not path.is_file() and path.parent in (Path(), Path("ds_configs")):
            path = shipped_folder("ds_configs") / f"{path.name.removesuffix('.json')}.json"
        if not path.is_file():
            raise UserError(
                f"the DeepSpeed config {name} does not exist; give a file, or zero1, zero2 or zero3"
            )
        file = cls(name, _without_auto(_parse(path)))
        file._check()
        return file

    def _check(self) -> None:
        for table in _TABLES:
            if not isinstance(self.content.get(table, {}), dict):
                raise UserError(f'"{table}" in {self.name} should be an object, {{...}}')
        expected = {*_TABLES, *(key for key in _SETTINGS if "." not in key)}
        for key in self.content.keys() - expected:
            # DeepSpeed ignores a misspelt key, and would run with its default.
            if nearest := difflib.get_close_matches(key, expected, n=1, cutoff=0.85):
                raise UserError(f'unknown key "{key}" in {self.name}; did you mean "{nearest[0]}"?')
        for key, value in flatten(self.content).items():
            trainers_own = key.startswith(("optimizer.", "scheduler.")) and key not in _SETTINGS
            if (key in _ACCEPTED or trainers_own) and value not in _ACCEPTED.get(key, []):
                choices = " or ".join(map(json.dumps, _ACCEPTED.get(key, [])))
                raise UserError(
                    f"{self._quote(key, value)} is not supported; "
                    + (f"use {choices}" if choices else "remove it")
                )

    def _quote(self, key: str, value: object) -> str:
        return f'"{key}": {json.dumps(value)} in {self.name}'

    @property
    def stage(self) -> int:
        """Stage 0 runs as stage 1, which makes the same updates in less memory."""
        return max(1, int(self.content.get("zero_optimization", {}).get("stage", 1)))

    def layer(self, ranks: int) -> Layer:
        flat, layer = flatten(self.content), Layer()
        for path in (path for path in _SETTINGS if path in flat):
            key, setting = _SETTINGS[path], Setting(flat[path], self._quote(path, flat[path]))
            if layer.setdefault(key, setting) is not setting and layer[key].value != setting.value:
                raise UserError(f"{layer[key].origin} contradicts {setting.origin}; keep one")
        if scheduler := flat.get("scheduler.type"):
            origin = self._quote("scheduler.type", scheduler)
            layer |= {key: Setting(value, origin) for key, value in _SCHEDULERS[scheduler].items()}
        factors = [layer[key] for key in ("batch.micro", "batch.accumulation") if key in layer]
        if "batch.size" not in layer and [type(factor.value) for factor in factors] == [int, int]:
            size = factors[0].value * factors[1].value * ranks
            origin = f"{factors[0].origin} with {factors[1].origin}, a batch of {size} here"
            layer["batch.size"] = Setting(size, origin)
        return layer

    def precision(self, *, bf16_device: bool) -> str:
        fp16 = self.content.get("fp16", {}).get("enabled", False)
        bf16 = self.content.get("bf16", {}).get("enabled", bf16_device and not fp16)
        if fp16 and bf16:
            raise UserError(f'{self.name} enables both "bf16" and "fp16"; keep one')
        return "bfloat16" if bf16 else "float16" if fp16 else "float32"

    def filled(
        self, recipe: Recipe, split: BatchSplit, precision: str, parameters: int
    ) -> dict[str, Any]:
        """The config that DeepSpeed gets. The optimizer and its schedule are the trainer's."""
        config = copy.deepcopy(self.content)
        for table in ("optimizer", "scheduler"):
            config.pop(table, None)
        if (
            config.pop("activation_checkpointing", None)
            and not recipe.engine.activation_checkpointing
        ):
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
        if precision == "bfloat16":
            # Summed in bf16, 128 micro-gradients come out several percent wrong.
            config.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
        zero = config.setdefault("zero_optimization", {})
        if zero.get("stage") == 0:
            logger.info("ZeRO stage 0 runs as stage 1, which makes the same updates in less memory")
        zero["stage"] = self.stage
        if split.ranks == 1:
            # There is nothing to overlap, and it would wait for the device in each micro-batch.
            zero["overlap_comm"] = False
        zero.setdefault("reduce_bucket_size", bucket_elements(parameters))
        zero.setdefault("allgather_bucket_size", bucket_elements(parameters))
        return config


def bucket_elements(parameters: int) -> int:
    """Several buckets let the reduction overlap the backward pass, but small ones are slow."""
    return -(-min(parameters, max(parameters // 4, 2**25), 2**27) // 1024) * 1024


def _parse(path: Path) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise UserError(f'{path} has the key "{repeated[0]}" twice; keep one')
        return dict(pairs)

    text = read_settings_text(path)
    try:
        content = json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        import hjson

        try:
            # DeepSpeed itself reads Hjson, so people's files have comments and trailing commas.
            content = hjson.loads(text, object_pairs_hook=without_repeats) if "{" in text else None
        except (ValueError, RecursionError, IndexError):
            raise UserError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object, {{...}}")
    if "bfloat16" in content:
        content.setdefault("bf16", content.pop("bfloat16"))
    return content


def _without_auto(table: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in table.items()
        if value not in ("auto", None)
    }
