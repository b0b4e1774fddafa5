"""A model in another family's layout, which that family's own code and its engines load."""

from pathlib import Path
from typing import Any

import torch

from data_pipeline.stored import write_json
from data_pipeline.vocabulary.loading import GENERATION_CONFIG
from pretrain.export.tokenizer import special_ids, write_tokenizer
from pretrain.formats.families import FUSED, ROPE_KEYS, Family, rope_type, translated
from pretrain.formats.model_folder import stored_weights
from pretrain.formats.run_folder import MODEL_CONFIG, WEIGHTS
from pretrain.importing.weights import Weights, whole, write_pieces
from pretrain.model import Model
from pretrain.network.config import NetworkConfig


def keeps_mask(model: Model, family: Family) -> bool:
    """A causal layout has no use for a mask that we added after the tokenizer's own tokens."""
    is_own = model.config.tokenizer.mask_id in model.vocabulary.backend.special.values()
    return is_own or family.reads_masks


def standard_weights(model: Model, family: Family) -> Weights:
    """Return the tensors under our names, but unfused, and with all that the family expects."""
    weights = _unfused(stored_weights(model.folder, model.config), model.config.network, family)
    mask_id = model.config.tokenizer.mask
    if not keeps_mask(model, family):
        tables = weights.keys() & {"embedding.weight", "output.weight"}
        return weights | {name: weights[name][:mask_id] for name in tables}
    has_trained = not model.config.is_as_imported
    if not family.can_tie or (has_trained and family.reads_masks):
        weights.setdefault("output.weight", weights["embedding.weight"])
    if has_trained:
        # We remove the mask's logit, so training has not lowered it, and others do not remove it.
        # As the mean of the other logits, it is never the largest.
        name = "output.weight" if "output.weight" in weights else "embedding.weight"
        table = weights[name].clone()
        table[mask_id] = 0
        table[mask_id] = table.sum(0, dtype=torch.float32) / (len(table) - 1)
        weights[name] = table
    return weights


def _unfused(weights: Weights, network: NetworkConfig, family: Family) -> Weights:
    """Split the stacked matrices, and add the biases that only the family has, as zeros."""
    weights = dict(weights)
    bias = family.bias_for(network.attention_bias)
    has_bias = {"attention.qkv": bool(bias), "attention.out": bias is True}
    for layer in range(network.layers):
        for matrix in network.layer_shape.matrices:
            path = f"blocks.{layer}.{matrix.path}"
            if has_bias.get(matrix.path):
                zeros = weights[f"{path}.weight"].new_zeros(sum(matrix.outputs))
                weights.setdefault(f"{path}.bias", zeros)
            branch, _, own = path.rpartition(".")
            for ending in ("weight", "bias"):
                if own in FUSED and f"{path}.{ending}" in weights:
                    names = (f"{branch}.{part}.{ending}" for part in FUSED[own])
                    parts = weights.pop(f"{path}.{ending}").split(matrix.outputs)
                    weights.update(zip(names, parts, strict=True))
    return weights


def write_native(model: Model, family: Family, folder: Path) -> None:
    weights = standard_weights(model, family)
    named = {str(translated(name, family.names)): tensor for name, tensor in weights.items()}
    write_pieces(folder / WEIGHTS, whole(named))
    roles = special_ids(model.config.tokenizer)
    if not keeps_mask(model, family):
        del roles["mask"]
    write_tokenizer(model, folder, roles, add_bos=bool(model.config.prompt_layout.opening))
    tokens = {f"{role}_token_id": index for role, index in roles.items()}
    config = _config(model.config.network, family, weights) | tokens
    write_json(folder / MODEL_CONFIG, config)
    generation: dict[str, Any] = tokens | {"eos_token_id": model.stop_ids}
    if "mask" in roles and not family.reads_masks:
        generation["suppress_tokens"] = [generation.pop("mask_token_id")]
    write_json(folder / GENERATION_CONFIG, generation)


def _config(network: NetworkConfig, family: Family, weights: Weights) -> dict[str, Any]:
    shape = network.layer_shape
    table = weights["embedding.weight"]
    llamas: dict[str, Any] = {
        "vocab_size": len(table),
        "hidden_size": shape.width,
        "num_hidden_layers": network.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_width,
        "intermediate_size": shape.mlp_width,
        "hidden_act": "silu",
        "max_position_embeddings": network.length,
        "rms_norm_eps": shape.kind.norm_eps,
        "attention_bias": bool(family.bias_for(network.attention_bias)),
        "tie_word_embeddings": "output.weight" not in weights,
    }
    if network.rope_scaling is not None and rope_type(network) == "yarn":
        # Some versions of transformers take the factor from the ratio of the two lengths.
        stretched = round(network.rope_scaling[0] * network.rope_scaling[3])
        llamas["max_position_embeddings"] = max(stretched, network.length)
        llamas["model_length"] = network.length
    config = {family.keys.get(key, key): value for key, value in llamas.items()}
    if family.reads_masks:
        config["block_size"] = (
            None if network.pattern.kind == "full" else network.pattern.noisy_length
        )
    if family.code is not None:
        model, stem = family.code
        of_model = f"{model}--modeling_{stem}.{family.architecture}"
        config["auto_map"] = {
            "AutoConfig": f"{model}--configuration_{stem}.{family.config_class}",
            "AutoModel": of_model,
            "AutoModelForCausalLM": of_model,
        }
    return {
        "model_type": family.model_type,
        "architectures": [family.architecture],
        "vocab_size": len(table),
        "torch_dtype": str(table.dtype).removeprefix("torch."),
        **config,
        **_rotary_settings(network, family),
        **family.constants,
        **family.extras,
    }


def _rotary_settings(network: NetworkConfig, family: Family) -> dict[str, Any]:
    """All versions of transformers read the older keys. Nemotron's code reads only the newer."""
    kind = rope_type(network)
    scaling: dict[str, Any] = {"rope_type": kind}
    length = "original_max_position_embeddings"
    if network.rope_scaling is not None:
        scaling |= zip(ROPE_KEYS[kind], network.rope_scaling, strict=False)
        scaling[length] = int(scaling[length])
    if kind == "yarn":
        # Their ratio scales the attention.
        scaling |= {"mscale": 1.0, "mscale_all_dim": 1.0}
    base = {"rope_theta": network.rope_base}
    if family.base == "ministral3":
        unscaled_queries = {"llama_4_scaling_beta": 0.0, length: network.length}
        return base | {"rope_parameters": unscaled_queries | scaling | base}
    return base | {"rope_scaling": None if network.rope_scaling is None else scaling}
