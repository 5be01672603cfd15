"""Brief runs of the molecule and distributed examples, and checks of their parts."""

import re

import jax
import numpy as np
import pytest
from flax import nnx

from tests.vision.examples import import_example, run

pytestmark = pytest.mark.examples


@pytest.mark.parametrize(
    ("name", "arguments", "code", "message"),
    [
        ("molecules", ["--help"], 0, "--plot PLOT"),
        ("molecules", ["--plot", "missing/plot.png"], 2, "directory that exists"),
        ("molecules", ["--plot", "plot.txt"], 2, "must be a .png"),
        ("distributed", ["--help"], 0, "--coordinator HOST:PORT"),
        ("distributed", ["--process-id", "0"], 2, "pass both --coordinator"),
        ("distributed", ["--processes", "0"], 2, "from 1 up"),
    ],
)
def test_help_and_bad_options(monkeypatch, capsys, name, arguments, code, message):
    monkeypatch.setattr("sys.argv", [name, *arguments])
    with pytest.raises(SystemExit, match=str(code)):
        import_example(name).main()
    assert message in "".join(capsys.readouterr())


def test_molecules_compiles_once_learns_and_plots(tmp_path):
    output = run("molecules", "--steps", "300", "--plot", tmp_path / "plot.png")
    assert "Compilations of the training step: 1\n" in output
    error, baseline = re.search(r"network (\S+), predicting the mean (\S+)", output).groups()
    assert float(error) < float(baseline)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_prediction_ignores_the_padding_and_the_rest_of_the_batch():
    molecules = import_example("molecules")
    graphs, activity, num_tokens = molecules.load()
    assert len(graphs) == len(activity) == 1017
    model = molecules.Model(num_tokens, nnx.Rngs(0))
    model.out.kernel[...] += 1  # It starts as zeros, which would hide any difference.
    predict = nnx.jit(molecules.Model.__call__)
    with jax.default_matmul_precision("highest"):
        alone = predict(model, molecules.join(graphs[2:3], 128, 256))
        together = predict(model, molecules.join(graphs[:3], 128, 256))
    assert together[2] != together[0]
    np.testing.assert_allclose(together[2], alone[0], rtol=1e-5)


def test_two_processes_match_one():
    output = run("distributed", "--steps", "20")
    own, edges = re.search(r"2 processes; this one holds (\d+) of (\d+) edges", output).groups()
    assert int(own) == pytest.approx(int(edges) / 2, rel=0.05)
    assert int(re.search(r"receives (\d+) rows", output)[1]) < 600  # of the other's 898
    assert "and 899 of 1797 nodes" in output
    split, whole = re.search(r"Final loss: (\S+) distributed, (\S+) in one", output).groups()
    assert float(split) == pytest.approx(float(whole), rel=1e-4)
    assert float(split) < np.log(10) / 2  # Half the loss of guessing.


def test_a_failed_process_fails_the_launcher():
    with pytest.raises(SystemExit, match="A process failed"):
        import_example("distributed").launch(processes=1, steps=0)
