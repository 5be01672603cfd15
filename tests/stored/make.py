"""Stores checkpoints, pickles and exported programs with the jaxops in the working directory.

Each directory here comes from a checkout of the release that names it, with JAX 0.10.2, Flax 0.12.8
and Orbax 0.12.13. They stand for files that users hold, so never make them again with newer code.
For a later release, run this in its checkout and name a new directory:

    PYTHONPATH=. python path/to/tests/stored/make.py path/to/tests/stored/RELEASE
"""

import functools
import pathlib
import pickle
import runpy
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import flax_layers
import jaxops


def pool(x, segments):
    return jaxops.segment_mean(x, segments), segments


def sum_batches(x, batches):
    return {kind: jaxops.segment_sum(x, segments) for kind, segments in batches.items()}, batches


def place(x, graph):
    return graph.place_nodes(x), graph


def main(directory):
    import orbax.checkpoint as ocp

    # The checkout has a `tests` package of its own, so the cases are loaded by path.
    cases = types.SimpleNamespace(**runpy.run_path(pathlib.Path(__file__).with_name("cases.py")))
    directory.mkdir()

    layers = {
        flavour: {name: cases.new_layer(flavour, name) for name in cases.SETTINGS}
        for flavour in ("linen", "nnx")
    }
    checkpoints = {"linen": {}, "nnx": {}}
    for name, (collection, values) in cases.STATE.items():
        variables = cases.new_variables(name)
        for variable, value in values.items():
            assert variables[collection][variable].shape == value.shape
            variables[collection][variable] = jnp.asarray(value)
            getattr(layers["nnx"][name], variable)[...] = value
        checkpoints["linen"][name] = variables
        checkpoints["nnx"][name] = nnx.state(layers["nnx"][name])
    segments = jaxops.Segments.from_lengths(cases.LENGTHS, cases.NUM_ROWS)
    groupings = {"segments": segments, "batches": cases.new_batches(), "graph": cases.new_graph()}

    functions = {name: getattr(jaxops, name) for name in jaxops.__all__}
    functions["from_lengths"] = jaxops.Segments.from_lengths
    functions["init_caches"] = flax_layers.nnx.init_caches
    functions["partial"] = functools.partial(jaxops.segment_max, segment_ids=segments, fill_value=9)

    for name, value in (layers | groupings | {"functions": functions}).items():
        (directory / f"{name}.pickle").write_bytes(pickle.dumps(value))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "checkpoint", checkpoints | groupings)
    # Only its presence matters, and Orbax writes the directory's path into it.
    (directory / "checkpoint/commit_success.txt").write_text("")

    # Source locations would name this machine's files.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    for function, *arguments in [
        (pool, np.zeros((cases.NUM_ROWS, 2), np.float32), segments),
        (sum_batches, cases.TOKENS, groupings["batches"]),
        (place, cases.ROWS, groupings["graph"]),
    ]:
        program = jax.export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))
        stored = program(*arguments).serialize(vjp_order=1)
        (directory / f"{function.__name__}.exported").write_bytes(stored)


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]).resolve())
