import numpy as np
import pytest

import data_pipeline
from data_pipeline import UserError
from data_pipeline.cli import main
from data_pipeline.toys.chains import value_tokens
from data_pipeline.toys.sudoku import generate, prepare_sudoku, solves
from data_pipeline.vocabulary.loading import load_vocabulary
from tests.support import stored_ids


def is_valid(grid):
    cells = np.reshape(grid, (9, 9))
    boxes = cells.reshape(3, 3, 3, 3).swapaxes(1, 2).reshape(9, 9)
    return all(
        sorted(unit) == [*range(1, 10)] for units in (cells, cells.T, boxes) for unit in units
    )


def count_solutions(grid):
    """Plain backtracking, which shares nothing with the generator's solver."""
    if 0 not in grid:
        return 1
    cell, cells = grid.index(0), np.reshape(grid, (9, 9))
    row, column = divmod(cell, 9)
    box = cells[row // 3 * 3 :, column // 3 * 3 :][:3, :3]
    free = set(range(1, 10)) - {*cells[row], *cells[:, column], *box.ravel()}
    return sum(count_solutions([*grid[:cell], digit, *grid[cell + 1 :]]) for digit in free)


@pytest.mark.parametrize("clues", [32, 40, 80])
def test_generated_puzzles_have_the_clues_and_one_solution(clues):
    for seed in "abc":
        puzzle, answer = generate(clues, seed)
        assert (np.count_nonzero(puzzle), count_solutions(puzzle)) == (clues, 1)
        assert is_valid(answer)
        assert solves(puzzle, answer)


def test_a_solution_must_be_valid_and_keep_every_clue():
    puzzle, answer = generate(40, "a")
    relabelled = [digit % 9 + 1 for digit in answer]
    assert is_valid(relabelled)
    assert not solves(puzzle, relabelled)
    assert not solves([0] * 81, [answer[1], answer[0], *answer[2:]])


PAIRS = [["".join(map(str, grid)) for grid in generate(45, seed)] for seed in "abc"]


@pytest.mark.parametrize(
    "text",
    [
        "puzzle,solution,rating\n" + "".join(f"{p},{s},7.2\n" for p, s in PAIRS),
        "\ufeffMy puzzles\r\n\r\n" + "".join(f"{s},{p.replace('0', '.')}\r\n" for p, s in PAIRS),
        "".join(f"{p}\n" for p, _ in PAIRS + PAIRS[:1]),
    ],
)
def test_sudoku_tables_in_their_usual_forms(tmp_path, text):
    (tmp_path / "in.csv").write_bytes(text.encode())
    assert (
        main(
            ["sudoku", str(tmp_path / "in.csv"), "--val-last", "1", "--out", str(tmp_path / "out")]
        )
        == 0
    )
    assert stored_ids(tmp_path / "out") == [list(map(int, p + s)) for p, s in PAIRS]
    assert data_pipeline.verify(tmp_path / "out") == []


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("8.30201E+79,1.8E+80", "spreadsheet"),
        (f"{PAIRS[0][0]},{PAIRS[1][1]}", "no valid solution"),
        ("0" * 81, "more than one"),
    ],
)
def test_a_bad_puzzle_is_named_by_its_line(tmp_path, capsys, row, message):
    (tmp_path / "in.csv").write_text(f"puzzle,solution\n{row}\n")
    assert main(["sudoku", str(tmp_path / "in.csv"), "--out", str(tmp_path / "out")]) == 2
    error = capsys.readouterr().err
    assert "line 2" in error
    assert message in error


def test_moons_lie_on_two_half_circles(moons):
    points = (np.array(stored_ids(moons)) - 0.5) / 64 * [3.5, 2] - [1.25, 0.75]
    distances = [abs(np.hypot(*(points - centre).T) - 1) for centre in ([0, 0], [1, 0.5])]
    assert np.min(distances, axis=0).max() < 0.25
    assert 0.4 < (distances[0] < distances[1]).mean() < 0.6


def test_a_zero_or_an_empty_name_is_not_taken_for_an_absent_flag(tmp_path, capsys):
    out = str(tmp_path / "out")
    assert main(["sudoku", "puzzles.csv", "--seed", "0", "--out", out]) == 2
    assert "for generated puzzles" in capsys.readouterr().err
    assert main(["prepare", "in.txt", "--tokenizer", "x", "--preset", "", "--out", out]) == 2
    assert "unknown preset" in capsys.readouterr().err
    with pytest.raises(UserError, match="at least 1"):
        prepare_sudoku(tmp_path / "out", count=3, val_last=0)


def test_each_program_computes_its_values(chains):
    vocabulary = load_vocabulary(chains)
    for ids in stored_ids(chains, ["validation"])[:20]:
        words = vocabulary.decode(ids[32:]).split()
        variables = {}
        for place in range(0, 32, 4):
            target, source, operation, written = words[place : place + 4]
            variables[target.rstrip("=")] = eval(source + operation, {}, variables) % 5
            assert written == str(variables[target.rstrip("=")])
        values = vocabulary.decode(value_tokens(np.array([ids[32:]]))[0]).split()
        assert values == list(map(str, variables.values()))
        assert len(values) == 8
