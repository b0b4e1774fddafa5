import json
import sys

import pytest
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer, models, pre_tokenizers

import data_pipeline
from data_pipeline import UserError
from data_pipeline.vocabulary.loading import load_vocabulary
from tests.support import from_hub, stored_ids, write_jsonl

pytestmark = pytest.mark.slow

AWKWARD = "def f(x):\n\tif x:\n        return  'naïve 中文 🙂'   \r\n\n\n end "
# Letters since Unicode 17, which not every regular expression library knows.
NEW_LETTERS = "a\ua7ce's \U00033477'll"
SPELLED = "a <|endoftext|> b [MASK] [SEP] </s> <mask> <|mask|> <extra_id_0> <pad>"


def prepared(folder, texts, tokenizer, **options):
    source = write_jsonl(folder / "in.jsonl", texts)
    manifest = data_pipeline.prepare([source], folder / "out", tokenizer, val_fraction=0, **options)
    return manifest, stored_ids(folder / "out")


@pytest.mark.parametrize(
    ("name", "file", "size", "eos", "mask"),
    [
        ("gpt2", "tokenizer.json", 50258, 50256, 50257),
        ("bert-base-uncased", "tokenizer.json", 30522, 102, 103),
        ("sentence-transformers/all-MiniLM-L6-v2", "tokenizer.json", 30522, 102, 103),
        ("t5-small", "tokenizer.json", 32101, 1, 32100),
        ("t5-small", "spiece.model", 32001, 1, 32000),
    ],
)
def test_ids_equal_the_reference_tokenizers(tmp_path, prose, name, file, size, eos, mask):
    path, texts = from_hub(name, file), [NEW_LETTERS, AWKWARD, "x", prose[:20_000]]
    if file.endswith(".model"):
        name, expected = path, SentencePieceProcessor(model_file=path).encode(texts)
    else:
        reference = Tokenizer.from_file(path)
        reference.no_truncation()
        reference.no_padding()
        expected = [reference.encode(text, add_special_tokens=False).ids for text in texts]
    manifest, (*ids, spelled) = prepared(tmp_path, [*texts, SPELLED], name)
    assert ids == [[*each, eos] for each in expected]
    info = manifest.tokenizer
    assert (info.vocab_size, info.eos_id, info.mask_id, info.dtype) == (size, eos, mask, "uint16")
    vocabulary = load_vocabulary(tmp_path / "out")
    assert vocabulary.info == info
    assert set(spelled[:-1]) & set(vocabulary.backend.special.values()) <= {info.unk_id}
    assert manifest.unknown_tokens == sum(each.count(info.unk_id) for each in [*ids, spelled])


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
def test_a_trained_tokenizer_is_lossless_and_has_the_asked_size(tmp_path, book, prose, kind):
    data_pipeline.train_tokenizer([book], tmp_path / "tokenizer", kind=kind, vocab_size=500)
    texts = [AWKWARD, SPELLED, prose[:5000]]
    manifest, ids = prepared(tmp_path, texts, tmp_path / "tokenizer")
    vocabulary = load_vocabulary(tmp_path / "out")
    assert [vocabulary.decode(each[:-1]) for each in ids] == texts
    assert ids[2][:-1] == vocabulary.encode(texts[2]).tolist()
    assert len(ids[2]) < 3000
    assert (manifest.tokenizer.vocab_size, manifest.unknown_tokens) == (500, 0)
    assert vocabulary.decode([manifest.tokenizer.mask_id]) == "<|mask|>"


def test_special_spellings_are_parsed_on_request_but_never_the_mask(tmp_path, tokenizer):
    manifest, (ids,) = prepared(tmp_path, ["a<|endoftext|>b"], tokenizer, parse_special=True)
    assert ids[1::2] == [manifest.tokenizer.eos_id] * 2
    (tmp_path / "second").mkdir()
    with pytest.raises(UserError, match="spells the mask"):
        prepared(tmp_path / "second", ["a<|mask|>b"], tokenizer, parse_special=True)


@pytest.mark.parametrize(
    ("last", "dtype"), [(65533, "uint16"), (65534, "uint32"), (99999, "uint32")]
)
def test_the_id_width_follows_the_largest_id_with_the_added_ones(tmp_path, last, dtype):
    words = Tokenizer(models.WordLevel({"[UNK]": 0, "low": 1, "high": last}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    spec = json.loads(words.to_str())
    (tmp_path / "words.json").write_text(json.dumps(spec), "utf-8-sig")
    manifest, ids = prepared(tmp_path, ["high odd low"], tmp_path / "words.json")
    assert ids == [[last, 0, 1, last + 1]]
    assert (manifest.tokenizer.mask_id, manifest.tokenizer.dtype) == (last + 2, dtype)
    assert manifest.unknown_tokens == 1


@pytest.mark.parametrize("fault", ["absent", "wrong"])
def test_the_reference_takes_over_from_the_fast_encoder(
    tmp_path, tokenizer, monkeypatch, caplog, fault
):
    import gigatoken

    real = gigatoken.Tokenizer.encode_batch
    if fault == "absent":
        monkeypatch.setitem(sys.modules, "gigatoken", None)
    else:
        monkeypatch.setattr(
            gigatoken.Tokenizer,
            "encode_batch",
            lambda self, texts, **more: real(
                self, [t.replace(b"zebra", b"horse") for t in texts], **more
            ),
        )
    caplog.set_level("INFO", "data_pipeline")
    _, (ids,) = prepared(tmp_path, ["a zebra"], tokenizer)
    assert load_vocabulary(tokenizer).decode(ids[:-1]) == "a zebra"
    assert "reference tokenizer did 1 of 1 tasks" in caplog.text


def test_the_fast_encoder_is_used_where_it_applies(tmp_path, tokenizer, caplog):
    caplog.set_level("INFO", "data_pipeline")
    prepared(tmp_path, [AWKWARD, SPELLED], tokenizer)
    assert "reference tokenizer" not in caplog.text


def test_bad_tokenizers_are_refused(tmp_path, book, tokenizer):
    (tmp_path / "empty.json").write_text("{}")
    for name, message in [
        (tmp_path / "absent.json", "does not exist"),
        (tmp_path, "holds no tokenizer"),
        (tmp_path / "empty.json", "neither"),
        (book, "neither"),
    ]:
        with pytest.raises(UserError, match=message):
            load_vocabulary(name)
    with pytest.raises(UserError, match="unknown special token"):
        load_vocabulary(tokenizer, eos="the")
    with pytest.raises(UserError, match="--vocab-size"):
        data_pipeline.train_tokenizer([book], tmp_path / "new", vocab_size=10)
    with pytest.raises(UserError, match="not empty"):
        data_pipeline.train_tokenizer([book], tokenizer, vocab_size=300)
