"""Block and drafting models in the pipeline and the server of transformers."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
import torch

import data_pipeline
import pretrain
from tests.support import status_of

pytestmark = pytest.mark.slow

PROMPT = "The value"


class Streamer:
    def __init__(self, model):
        self.tokens, self.calls_before, self.calls, self.has_ended = [], [], 0, False
        model.network.register_forward_hook(self._count)

    def _count(self, *_):
        self.calls += 1

    def put(self, tokens):
        self.tokens += tokens.flatten().tolist()
        self.calls_before.append(self.calls)

    def end(self):
        self.has_ended = True


@pytest.fixture(scope="module")
def exports(trained, tmp_path_factory):
    from transformers import pipeline

    found = {}
    for recipe, own in {"bd3lm": {"objective__block_length": 4}, "ar-draft": {}}.items():
        run, out = trained(recipe, model__length=32, **own), tmp_path_factory.mktemp("export")
        assert status_of("export", run, "--out", out, "--license", "mit") == 0
        found[recipe] = (
            pretrain.load(run),
            pipeline("text-generation", str(out), trust_remote_code=True),
        )
    return found


@pytest.mark.parametrize(("recipe", "sampler"), [("bd3lm", "spread"), ("ar-draft", "verify")])
def test_a_pipeline_streams_our_sample_as_it_is_written_and_stops(exports, recipe, sampler):
    model, pipeline = exports[recipe]
    (sample,) = model.generate(prompt=PROMPT, sampler=sampler, max_new_tokens=16, seed=1)
    usual = {"seed": 1, "temperature": 1.0, "max_new_tokens": 16}
    whole = Streamer(pipeline.model)
    assert pipeline(PROMPT, streamer=whole, **usual) == [{"generated_text": sample.text}]
    assert (whole.tokens[-16:], whole.has_ended) == (sample.ids[-17:-1], True)
    assert whole.calls == sample.network_calls
    assert whole.calls_before[1] <= 4

    end = next(
        n for n in range(-13, -4) if model.vocabulary.decode(whole.tokens[n - 3 : n]).isascii()
    )
    stop = model.vocabulary.decode(whole.tokens[end - 3 : end])
    stopped = Streamer(pipeline.model)
    settings = {"stop_strings": stop, "tokenizer": pipeline.tokenizer, "streamer": stopped}
    assert pipeline(PROMPT, **usual | settings)[0]["generated_text"].endswith(stop)
    assert stopped.tokens == whole.tokens[:end]
    assert stopped.calls < sample.network_calls
    assert len(pipeline([PROMPT, "a"], batch_size=2)) == 2


def test_a_block_model_writes_a_token_a_call_and_its_steps_are_for_the_new_tokens(exports):
    writer = exports["bd3lm"][1].model
    for settings, calls in [({}, 8), ({"steps": 4}, 4), ({"steps": 2, "sampler": "ancestral"}, 2)]:
        streamer = Streamer(writer)
        output = writer.generate(
            torch.tensor([[5, 6, 7]]), max_new_tokens=8, streamer=streamer, **settings
        )
        assert (streamer.calls, streamer.tokens) == (calls, output[0].tolist())
    with pytest.raises(ValueError, match="do not predict the next token"):
        writer(output)


def test_a_long_prompt_takes_no_tokens_from_the_others_of_its_batch(exports):
    _, pipeline = exports["bd3lm"]
    batch = pipeline.tokenizer(["a", "x" * 27], return_tensors="pt", padding=True)
    settings = {"max_new_tokens": 8, "seed": 0}
    together = pipeline.model.generate(**batch, **settings)[:, 27:]
    alone = pipeline.model.generate(
        batch.input_ids[:1][batch.attention_mask[:1] > 0][None], **settings
    )
    assert together[0].equal(alone[0, 1:])
    assert together[1, 3:].tolist() == [pipeline.tokenizer.pad_token_id] * 5


def test_drafts_give_way_to_a_setting_that_only_transformers_has(exports):
    writer = exports["ar-draft"][1].model
    greedy = {"input_ids": torch.tensor([[0, 5, 6]]), "max_new_tokens": 12, "do_sample": False}
    plain = writer.generate(**greedy, return_dict_in_generate=True).sequences
    assert writer.generate(**greedy).equal(plain)
    with pytest.raises(ValueError, match="has no num_beams"):
        writer.generate(**greedy, num_beams=2, sampler="verify")


def test_the_card_names_the_base_model_its_licence_and_the_task(exports, tmp_path):
    from huggingface_hub import ModelCard

    from pretrain.export.card import model_card
    from pretrain.formats.record import Base

    model, pipeline = exports["bd3lm"]
    data = ModelCard.load(f"{pipeline.model.name_or_path}/README.md").data
    assert (data.base_model, data.license, data.pipeline_tag) == (None, "mit", "text-generation")
    model.config.base = Base(name="some/model", licence="a: b")
    data = ModelCard(model_card(model, family=None)).data
    assert (data.base_model, data.license) == ("some/model", "a: b")


def test_the_server_of_transformers_streams_a_chat(trained, chat_tokenizer, tmp_path):
    sums = [{"question": f"{a}+{b}", "answer": str(a + b)} for a in range(30) for b in range(30)]
    (source := tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, sums)))
    data_pipeline.prepare([source], tmp_path / "data", chat_tokenizer, layout="chat")
    run = trained("ar-draft", tmp_path / "data", model__length=24, budget__flops=2e9)
    assert status_of("export", run, "--out", tmp_path / "export") == 0
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    serve = ["serve", tmp_path / "export", "--trust-remote-code", "--host", "127.0.0.1"]
    server = subprocess.Popen(
        [sys.executable, "-m", "transformers.cli.transformers", *serve, "--port", str(port)],
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        start_new_session=True,
    )
    messages = [{"role": "user", "content": "12+13"}]
    body = {
        "model": str(tmp_path / "export"),
        "messages": messages,
        "temperature": 0,
        "stream": True,
    }
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    try:
        while server.poll() is None:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    break
            time.sleep(0.2)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        lines = direct.open(request, timeout=300).read().decode().splitlines()
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    pieces = [choice["delta"].get("content") or "" for each in events for choice in each["choices"]]
    (sample,) = pretrain.load(run).generate(prompt=messages, temperature=0)
    assert "".join(pieces) == sample.text != ""
