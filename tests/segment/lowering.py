"""Reads a program without running it: its operations and its temporaries."""

import re

import jax
import numpy as np
import pytest

both = pytest.mark.parametrize("platform", ["cuda", "tpu"])
MOVING = ("gather", "scatter", "sort", "while", "case", "reduce")


def shaped(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def lowered(platform, function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def operations(text, names=MOVING):
    return sorted(re.findall(rf"stablehlo\.({'|'.join(names)})\"?[ (]", text))


def with_gradient(op):
    def function(x, *others):
        out, pullback = jax.vjp(lambda x: op(x, *others), x)
        return out, pullback(out)

    return function


def temporaries(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes
