import numpy as np
import pytest

import data_pipeline
from data_pipeline import UserError
from pretrain.data.batches import Corpus, Rows
from pretrain.data.row_order import MIXTURE_PERIOD, DataPosition
from pretrain.training.validation import ValidationSet
from tests.support import stored_ids, write_jsonl


def rows_of(folder, length=16, seed=0, score_frame=False):
    return Rows(Corpus([folder], [], length, score_frame), "train", seed)


def test_an_epoch_holds_each_window_of_the_stream_once(packed):
    rows, stream = rows_of(packed), np.concatenate(stored_ids(packed, ["train"]))
    windows = stream[: len(stream) // 14 * 14].reshape(-1, 14).tolist()
    first, second = (rows.read(epoch * len(rows) + np.arange(len(rows))) for epoch in (0, 1))
    assert (
        sorted(first.x0[:, 1:-1].tolist()) == sorted(second.x0[:, 1:-1].tolist()) == sorted(windows)
    )
    assert first.x0[:, 1:-1].tolist() not in (windows, second.x0[:, 1:-1].tolist())
    assert (first.x0[:, [0, -1]] == first.tokenizer.eos_id).all()
    assert (rows_of(packed, seed=1).read(np.arange(9)).x0 != first.x0[:9]).any()


def test_padding_is_neither_attended_nor_corruptible(padded):
    rows = rows_of(padded)
    batch = rows.read(np.arange(len(rows)))
    kept = [row[where].tolist() for row, where in zip(batch.x0, batch.corruptible, strict=True)]
    assert sorted(kept) == sorted(ids[:15] for ids in stored_ids(padded, ["train"]))
    assert (batch.attended[:, 1:] == batch.corruptible[:, 1:]).all()
    assert batch.attended[:, 0].all()
    assert not batch.attended.all()


def test_a_prompt_stays_clean_and_the_filler_is_scored(prompted):
    from data_pipeline.vocabulary.loading import load_vocabulary

    batch, vocabulary = rows_of(prompted).read(np.arange(20)), load_vocabulary(prompted)
    assert batch.attended is None
    for row, corruptible in zip(batch.x0, batch.corruptible, strict=True):
        prompt, answer = vocabulary.decode(row[~corruptible]), vocabulary.decode(row[corruptible])
        assert prompt.endswith("\n")
        assert answer.replace("<|endoftext|>", "") == str(sum(map(int, prompt.split("+"))))
        assert corruptible[-1]


@pytest.mark.parametrize("layout", ["packed", "padded", "prompted"])
@pytest.mark.parametrize("score_frame", [False, True])
def test_the_denominator_counts_the_corruptible_positions(layout, score_frame, request):
    rows, numbers = rows_of(request.getfixturevalue(layout), score_frame=score_frame), np.arange(50)
    assert rows.corruptible_count(numbers) == rows.read(numbers).corruptible.sum()


def one_letter_corpus(folder, letter, tokenizer, **options):
    source = write_jsonl(folder / f"{letter}.jsonl", [f"{letter}{n}" for n in range(100, 300)])
    data_pipeline.prepare([source], folder / letter, tokenizer, val_last=20, **options)
    return folder / letter


def test_a_mixture_keeps_its_weights_and_goes_through_each_source_evenly(tmp_path, tokenizer):
    folders = [one_letter_corpus(tmp_path, letter, tokenizer, layout="padded") for letter in "QZ"]
    corpus = Corpus(folders, [3, 1], 8, False)
    x0 = Rows(corpus, "train", 0).read(np.arange(MIXTURE_PERIOD)).x0
    is_first = x0[:, 1] == stored_ids(folders[0])[0][0]
    assert is_first.sum() == 0.75 * MIXTURE_PERIOD
    assert np.ptp(np.unique(x0[is_first], axis=0, return_counts=True)[1]) <= 1
    # A row's place in the batch sets its time, so the place must not tell the source.
    np.testing.assert_allclose(is_first.reshape(-1, 16).mean(0), 0.75, atol=0.03)
    end = DataPosition(seed=0, row=720)
    assert corpus.epochs(end) == [3.0, 1.0]
    end.turns.append(corpus.reshuffle_at(end, seed=1))
    assert corpus.epochs(end) == [3.0, 1.0]


def test_a_mixture_of_unlike_folders_is_refused(tmp_path, book, packed, padded):
    data_pipeline.train_tokenizer([book], tmp_path / "other", vocab_size=280)
    other = one_letter_corpus(tmp_path, "Q", tmp_path / "other")
    for second, message in [(other, "different tokenizers"), (padded, "different layouts")]:
        with pytest.raises(UserError, match=message):
            Corpus([packed, second], [1, 1], 16, False)


def test_unigram_nll_is_that_of_the_training_frequencies(packed):
    train, held_out = (np.concatenate(stored_ids(packed, [s])) for s in ("train", "validation"))
    counts = 1 + np.bincount(train[: len(train) // 14 * 14], minlength=301)
    expected = -np.log(counts / counts.sum())[held_out[: len(held_out) // 14 * 14]].mean()
    bare, framed = (
        ValidationSet(Corpus([packed], [], 16, score_frame), 2000).control_nlls()["unigram_nll"]
        for score_frame in (False, True)
    )
    assert bare == pytest.approx(expected)
    assert framed == pytest.approx(expected * 14 / 16)
