import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pretrain.data.row_order import MIXTURE_PERIOD, DataPosition, Reshuffle, RowOrder

PHASES = st.lists(st.tuples(st.integers(1, 150), st.integers(1, 7)), min_size=1, max_size=3)


def slots_of(eighths, folders):
    return np.array([0, eighths, 8] if folders == 2 else [0, 8]) * MIXTURE_PERIOD // 8


@given(PHASES, st.lists(st.integers(1, 90), min_size=1, max_size=2))
def test_no_row_repeats_before_its_epoch_is_over_whatever_the_turns(phases, counts):
    position = DataPosition(seed=0)
    taken, read = [0] * len(counts), []
    for seed, (rows, eighths) in enumerate(phases):
        position.turns.append(Reshuffle(row=position.row, seed=seed, taken=taken))
        order = RowOrder(position, slots_of(eighths, len(counts)), counts)
        read += zip(*order.rows(position.row + np.arange(rows)), strict=True)
        position.row += rows
        taken = order.taken_before(position.row)
    for folder, count in enumerate(counts):
        own = [row for source, row in read if source == folder]
        assert len(own) == taken[folder]
        for epoch in (own[start : start + count] for start in range(0, len(own), count)):
            assert len(set(epoch)) == len(epoch)


def test_a_turn_after_a_released_mixture_passes_every_row_that_it_may_have_read():
    counts, position = [10**6, 10**6], DataPosition(seed=0, row=MIXTURE_PERIOD + 9000)
    before = RowOrder(position, slots_of(2, 2), counts)
    earlier = set(zip(*before.rows(np.arange(position.row)), strict=True))
    position.turns = [Reshuffle(row=position.row, seed=0, taken=before.taken_before(position.row))]
    sources, rows = RowOrder(position, slots_of(6, 2), counts).rows(
        position.row + np.arange(MIXTURE_PERIOD)
    )
    assert earlier.isdisjoint(zip(sources, rows, strict=True))
    assert sources.mean() == 1 / 4
