"""A model as one GGUF file, for llama.cpp."""

import json
from dataclasses import replace
from pathlib import Path

import gguf
import torch
from torch import Tensor

from pretrain.export.native import standard_weights
from pretrain.export.tokenizer import chat_template, special_ids
from pretrain.formats.engines import word_rule
from pretrain.formats.families import FAMILIES, Family, translated
from pretrain.model import Model
from pretrain.network.attention import rotary_rates

# In these, the channels that rotate together are neighbours.
_INTERLEAVED = ("llama", "llada")


def write_gguf(model: Model, family: Family, path: Path) -> None:
    network = model.config.network
    shape = network.layer_shape
    weights = standard_weights(model, family)
    writer = gguf.GGUFWriter(path, arch=family.name, use_temp_file=True)
    if model.config.base.licence:
        writer.add_license(model.config.base.licence)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(network.length)
    writer.add_embedding_length(shape.width)
    writer.add_block_count(network.layers)
    writer.add_feed_forward_length(shape.mlp_width)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_width)
    writer.add_value_length(shape.head_width)
    writer.add_layer_norm_rms_eps(shape.kind.norm_eps)
    writer.add_rope_freq_base(shape.rope_base)
    if not network.causal:
        writer.add_causal_attention(False)
        writer.add_diffusion_shift_logits(network.shift_outputs)
    _add_tokenizer(writer, model, tokens=len(weights["embedding.weight"]))

    if shape.rope_scaling is not None:
        like = torch.zeros(())
        factors = rotary_rates(replace(shape, rope_scaling=None), like) / rotary_rates(shape, like)
        writer.add_tensor("rope_freqs.weight", factors.numpy())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, network.layers)
    for name, tensor in weights.items():
        if family.name in _INTERLEAVED and (".q_proj." in name or ".k_proj." in name):
            tensor = _interleaved(tensor, shape.head_width)
        llamas = str(translated(name, FAMILIES["llama"].names))
        theirs = str(names.get_name(llamas, try_suffixes=(".weight", ".bias")))
        writer.add_tensor(theirs, tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _interleaved(rows: Tensor, head_width: int) -> Tensor:
    """In each head, put channel k + D / 2 right after channel k."""
    return rows.unflatten(0, (-1, 2, head_width // 2)).transpose(1, 2).flatten(0, 2)


def _add_tokenizer(writer: gguf.GGUFWriter, model: Model, tokens: int) -> None:
    vocabulary = model.vocabulary
    spec = json.loads(vocabulary.backend.content)
    roles = special_ids(vocabulary.info)
    # An id that no token has, between others, still has a row.
    pieces = {index: (f"[PAD{index}]", gguf.TokenType.UNUSED) for index in range(tokens)}
    for piece, index in vocabulary.backend.pieces.items():
        pieces[index] = (piece, gguf.TokenType.NORMAL)
    for token in spec["added_tokens"]:
        kind = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        pieces[token["id"]] = (token["content"], kind)
    for role, special in roles.items():
        if special in pieces:
            pieces[special] = (vocabulary.decode([special]), gguf.TokenType.CONTROL)
            getattr(writer, f"add_{role}_token_id")(special)
    for stop, add in zip(model.stop_ids[1:], ("eot", "eom"), strict=False):
        getattr(writer, f"add_{add}_token_id")(stop)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(str(word_rule(vocabulary)))
    writer.add_token_list([piece for piece, _ in pieces.values()])
    writer.add_token_types([kind for _, kind in pieces.values()])
    merges = spec["model"]["merges"]
    writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in merges])
    layout = model.config.prompt_layout
    writer.add_add_bos_token(bool(layout.opening))
    # llama.cpp's programs put any prompt into a template, and have their own for a file without.
    bare = "{% for message in messages %}{{ message.content }}{% endfor %}"
    if layout.prompt_end:
        writer.add_chat_template(bare + "{{ '\\n' }}")
    else:
        writer.add_chat_template(chat_template(vocabulary) or bare)
