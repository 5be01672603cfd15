"""A brief run of the quickstart, and a check of its clips."""

import re

import jax
import numpy as np
import pytest

import jaxops
from tests.vision.examples import import_example, run

pytestmark = pytest.mark.examples


def test_help(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["quickstart.py", "--help"])
    with pytest.raises(SystemExit, match="0"):
        import_example("quickstart").main()
    assert "--steps" in capsys.readouterr().out


def test_a_short_run_learns_and_names_its_implementation():
    output = run("quickstart", "--steps", "500")
    assert re.search(r"step +500/500 +loss \d", output)
    digit, direction = map(float, re.search(r"digit (\S+)%, direction (\S+)%", output).groups())
    # Chance is 10% for the digit, and a model blind to order gets half of the directions.
    assert digit > 50
    assert direction > 80
    native = "native" in jaxops.available_implementations() and jax.default_backend() == "cpu"
    assert f"on the {'native' if native else 'xla'} implementation" in output


def test_clips_move_as_labelled_and_end_in_padding():
    quickstart, count = import_example("quickstart"), 40
    dots = np.zeros((count, 8, 8))
    dots[:, 0, 0] = 1
    clips = quickstart.film(dots, np.zeros(count, int), np.random.default_rng(0))
    moves = [(0, 1), (0, -1), (1, 0), (-1, 0)]
    assert set(clips.directions) == {0, 1, 2, 3}
    for clip, direction in enumerate(clips.directions):
        positions = np.argwhere(clips.frames[clips.clip_ids == clip])[:, 1:3]
        assert 3 <= len(positions) <= 5
        assert (np.diff(positions, axis=0) == moves[direction]).all()
    assert not clips.frames[clips.clip_ids == -1].any()
