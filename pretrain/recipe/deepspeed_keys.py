"""The keys of a DeepSpeed JSON whose effect on this trainer is known. All others are refused.

DeepSpeed ignores a misspelt key, and some of its real ones change the gradient.
"""

import difflib
import json
from collections.abc import Mapping
from typing import Any

from data_pipeline.errors import UserError

# These become recipe keys, whose schema checks their values.
SETTINGS = {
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
SCHEDULERS: dict[str, dict[str, Any]] = {
    "WarmupLR": {"optimizer.schedule": "constant"},
    "WarmupCosineLR": {"optimizer.schedule": "cosine"},
    "WarmupDecayLR": {"optimizer.schedule": "wsd", "optimizer.decay": 1.0},
}

_EITHER = [True, False]
# Any other value of these keys changes the update, or asks for what this trainer does not do.
_CHOICES: dict[str, list[Any]] = {
    "optimizer.type": ["AdamW", "Adam", "adamw", "adam"],
    "optimizer.params.adam_w_mode": [True],
    "optimizer.params.bias_correction": [True],
    "optimizer.params.torch_adam": _EITHER,
    "scheduler.type": list(SCHEDULERS),
    "scheduler.params.warmup_min_lr": [0],
    "scheduler.params.warmup_min_ratio": [0],
    "scheduler.params.warmup_type": ["linear"],
    "scheduler.params.last_batch_iteration": [-1],
    "gradient_allreduce_op": ["mean"],
    "gradient_predivide_factor": [1],
    "prescale_gradients": [False],
    "sparse_gradients": [False],
    "managed_gradient_accumulation": [True],
    "communication_data_type": ["fp32", "bf16"],
    "data_types.grad_accum_dtype": ["fp32", "bf16"],
    "bf16.enabled": _EITHER,
    "bf16.check_grad_overflow": [True],
    "bf16.bf16_master_weights_and_grads": [False],
    "bf16.bf16_optimizer_states": [False],
    "bf16.immediate_grad_update": [False],
    "fp16.enabled": [False],
    "amp.enabled": [False],
    "torch_autocast.enabled": [False],
    "flops_profiler.enabled": [False],
    "tensor_parallel.autotp_size": [0, 1],
    "sequence_parallel_size": [1],
    "checkpoint.load_universal": [False],
    "zero_allow_untested_optimizer": _EITHER,
    "zero_force_ds_cpu_optimizer": _EITHER,
    "wall_clock_breakdown": _EITHER,
    "memory_breakdown": _EITHER,
    "dump_state": _EITHER,
    "zero_optimization.stage": [0, 1, 2, 3],
    "zero_optimization.overlap_comm": _EITHER,
    "zero_optimization.contiguous_gradients": _EITHER,
    "zero_optimization.reduce_scatter": _EITHER,
    "zero_optimization.use_multi_rank_bucket_allreduce": _EITHER,
    "zero_optimization.allgather_partitions": _EITHER,
    "zero_optimization.round_robin_gradients": _EITHER,
    "zero_optimization.ignore_unused_parameters": _EITHER,
    "zero_optimization.memory_efficient_linear": _EITHER,
    "zero_optimization.log_trace_cache_warnings": _EITHER,
    "zero_optimization.compute_grad_norm": [True],
    "zero_optimization.cpu_offload": _EITHER,
    "zero_optimization.offload_optimizer.device": ["none", "cpu"],
    "zero_optimization.offload_optimizer.pin_memory": _EITHER,
    "zero_optimization.offload_optimizer.ratio": [1],
    "zero_optimization.offload_param.device": ["none", "cpu"],
    "zero_optimization.offload_param.pin_memory": _EITHER,
    "zero_optimization.mics_shard_size": [-1],
    "zero_optimization.zero_hpz_partition_size": [1],
    "zero_optimization.zero_quantized_weights": [False],
    "zero_optimization.zero_quantized_gradients": [False],
    # These three concern DeepSpeed's own checkpoints, which are not used.
    "zero_optimization.stage3_gather_16bit_weights_on_model_save": _EITHER,
    "zero_optimization.stage3_gather_fp16_weights_on_model_save": _EITHER,
    "zero_optimization.load_from_fp32_weights": _EITHER,
}
# Sizes and scales that change speed or memory, and not the update. Each has its least value.
_NUMBERS = {
    "steps_per_print": 1,
    "zero_optimization.reduce_bucket_size": 1,
    "zero_optimization.allgather_bucket_size": 1,
    "zero_optimization.sub_group_size": 1,
    "zero_optimization.stage3_prefetch_bucket_size": 0,
    "zero_optimization.stage3_param_persistence_threshold": 0,
    "zero_optimization.stage3_model_persistence_threshold": 0,
    "zero_optimization.stage3_max_live_parameters": 0,
    "zero_optimization.stage3_max_reuse_distance": 0,
}
# Whatever these hold, it only makes DeepSpeed log, or the trainer drops it.
_HARMLESS_TABLES = (
    "activation_checkpointing",
    "comms_logger",
    "csv_monitor",
    "tensorboard",
    "timers",
    "wandb",
)
# Nothing inside these counts while their `enabled` is false, the only value that is accepted.
_SWITCHED_OFF_TABLES = ("amp", "flops_profiler", "fp16", "torch_autocast")
# DeepSpeed's own default for these is null.
_NULLABLE = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "steps_per_print",
    "communication_data_type",
    "data_types.grad_accum_dtype",
    "optimizer",
    "scheduler",
    "zero_optimization.overlap_comm",
    "zero_optimization.offload_optimizer",
    "zero_optimization.offload_optimizer.nvme_path",
    "zero_optimization.offload_param",
    "zero_optimization.offload_param.nvme_path",
)

_KEYS = {*SETTINGS, *_CHOICES, *_NUMBERS}
_TABLES = {key.rpartition(".")[0] for key in _KEYS if "." in key}


def quote(file: str, key: str, value: object) -> str:
    return f'"{key}": {json.dumps(value)} in {file}'


def check_keys(table: Mapping[str, Any], file: str, prefix: str = "") -> None:
    for name, value in table.items():
        key = prefix + name
        if key in _HARMLESS_TABLES or (value is None and key in _NULLABLE):
            continue
        if "." in name:
            raise UserError(f'"{key}" in {file} has a dot in its name; nest it in objects instead')
        if key in _KEYS:
            _check_value(key, value, file)
        elif key not in _TABLES:
            _refuse_key(key, value, file)
        elif key in _SWITCHED_OFF_TABLES and isinstance(value, dict):
            _check_value(f"{key}.enabled", value.get("enabled", False), file)
        elif isinstance(value, dict):
            check_keys(value, file, f"{key}.")
        elif value != "auto":
            raise UserError(f'"{key}" in {file} should be an object, {{...}}')


def _check_value(key: str, value: Any, file: str) -> None:
    if value == "auto":
        return
    if key in _CHOICES:
        # In Python, true equals 1.
        is_switch = isinstance(_CHOICES[key][0], bool)
        accepted = value in _CHOICES[key] and isinstance(value, bool) == is_switch
        advice = " or ".join(map(json.dumps, _CHOICES[key]))
    elif key in _NUMBERS:
        accepted = type(value) in (int, float) and _NUMBERS[key] <= value < 2**64
        advice = f"a number of at least {_NUMBERS[key]}"
    else:
        accepted = value is not None and not isinstance(value, dict)
        advice = 'a value, or "auto"'
    if key == "fp16.enabled":
        advice = "bf16 or float32, by removing it. A stopped run resumes in either"
    if not accepted:
        raise UserError(f"{quote(file, key, value)} is not supported; use {advice}")


def _refuse_key(key: str, value: Any, file: str) -> None:
    """Suggest a sibling. Names are compared without the table's, which they all share."""
    table, _, name = key.rpartition(".")
    known = (each.rpartition(".") for each in (*_KEYS, *_TABLES, *_HARMLESS_TABLES))
    siblings = [own for parent, _, own in known if parent == table]
    if nearest := difflib.get_close_matches(name, siblings, n=1, cutoff=0.8):
        advice = f'did you mean "{nearest[0]}"? If not, remove it'
    else:
        advice = "remove it"
    raise UserError(
        f"{quote(file, key, value)} is not supported, since its effect here is unknown; {advice}"
    )
