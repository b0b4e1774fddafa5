"""The memory that `pretrain import` and `init_from` need, on a random Llama of 1.2B parameters.

Usage: python benchmarks/import_memory.py --tokenizer HuggingFaceTB/SmolLM2-135M

The shape is Llama 3.2 1B's, in bf16, with more layers in place of its larger vocabulary.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from data_pipeline.vocabulary.loading import load_vocabulary
from pretrain.importing.weights import write_pieces

# Each prints the state of its process when it is done.
IMPORT = "from pretrain.cli.main import main; assert not main(['import', source, '--out', model])"
START = """
from pretrain.formats.model_config import find_model
from pretrain.training.saving.resumption import initial_state
from pretrain.network.transformer import shapes_only
network = find_model(model)[1].network
stored = initial_state(model, network)
for name in shapes_only(network).weights():
    stored("weights", name).sum()
"""


def write_llama(folder: Path, tokenizer: str) -> int:
    """Returns its number of parameters."""
    vocabulary = load_vocabulary(tokenizer)
    vocabulary.save(folder)
    config = LlamaConfig(
        vocab_size=len(vocabulary.backend.pieces),
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=18,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: own.shape for name, own in LlamaForCausalLM(config).named_parameters()}
    drawn = {shape: torch.randn(shape).bfloat16() for shape in set(shapes.values())}
    write_pieces(folder / "model.safetensors", {name: [drawn[s]] for name, s in shapes.items()})
    return sum(shape.numel() for shape in shapes.values())


def gigabytes_of(code: str, source: Path, model: Path) -> dict[str, float]:
    """The peak, with the mapped file's pages, and at the end the memory that is no file's."""
    names = f"source, model = {json.dumps(str(source))}, {json.dumps(str(model))}"
    program = f"{names}\n{code}\nprint(open('/proc/self/status').read())"
    status = subprocess.check_output([sys.executable, "-c", program], text=True)
    kibibytes = dict(re.findall(r"(VmHWM|RssAnon):\s*(\d+)", status))
    return {"peak": int(kibibytes["VmHWM"]) * 1024e-9, "own": int(kibibytes["RssAnon"]) * 1024e-9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        source, model = Path(scratch, "source"), Path(scratch, "model")
        source.mkdir()
        parameters = write_llama(source, options.tokenizer)
        size = (source / "model.safetensors").stat().st_size / 1e9
        print(f"{parameters:,} parameters, in a file of {size:.2f} GB")
        for name, code in (("import", IMPORT), ("reading init_from", START)):
            used = gigabytes_of(code, source, model)
            print(
                f"{name}: a peak of {used['peak']:.2f} GB, {used['peak'] / size:.2f} times the "
                f"file; {used['own']:.2f} GB are not shared with other processes"
            )


if __name__ == "__main__":
    main()
