"""Sizes the caches of a model's streaming layers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from flax_layers.nnx._vision import StreamingTemporalShift


def init_caches(model: nnx.Module, /, *args: Any, **kwargs: Any) -> None:
    """Starts a stream in every `StreamingTemporalShift` that `model(*args, **kwargs)` calls.

    A copy of the model is traced to find each layer's input, so nothing is computed, and nothing
    changes but the caches, which become zeros. Any array may be a `jax.ShapeDtypeStruct`.
    It raises if the call reaches no streaming layer, or one of them twice.

    Examples:
        >>> from flax import nnx
        >>> model = nnx.Sequential(nnx.Linear(3, 8, rngs=nnx.Rngs(0)), StreamingTemporalShift())
        >>> init_caches(model, jnp.ones((5, 3)))
        >>> model.layers[1].fold.shape
        (5, 2)
    """
    if not (isinstance(model, nnx.Module) and callable(model)):
        raise TypeError(
            f"init_caches: model is a {type(model).__name__}. Pass an nnx.Module that has a "
            "__call__, and then its arguments. A Linen model gets its caches from init."
        )
    graph, state = nnx.split(model)
    leaves, tree = jax.tree.flatten((args, kwargs))
    # The other arguments stay as they are, so that the model can branch on them.
    shapes = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)}

    reported: dict[int, Any] = {}
    # A transformation calls a copy of its own, so a `cond` may use one layer in both branches.
    called: list[StreamingTemporalShift] = []
    repeated: set[int] = set()

    def keep(number: int, layer: StreamingTemporalShift, cache: jax.Array) -> None:
        if layer.fold is not None:
            repeated.add(number)
        layer.fold = nnx.Cache(cache)

    def report(number: int, layer: StreamingTemporalShift, cache: jax.Array) -> None:
        if any(layer is other for other in called):
            repeated.add(number)
        called.append(layer)
        reported[number] = jax.typeof(cache)

    def call(
        on_start: Callable[..., None], state: nnx.State, arrays: dict[int, jax.Array]
    ) -> list[jax.Array | None]:
        copy: Any = nnx.merge(graph, state, copy=True)
        layers = _streaming_layers(copy)
        for number, layer in enumerate(layers):
            layer.fold, layer._on_start = None, functools.partial(on_start, number)
        inputs = jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
        args, kwargs = nnx.clone(inputs)
        copy(*args, **kwargs)
        return [None if layer.fold is None else layer.fold[...] for layer in layers]

    try:  # A cache that is stored in its layer gains the axes of every vmap and scan around it.
        folds = dict(enumerate(jax.eval_shape(functools.partial(call, keep), state, shapes)))
    except (TypeError, ValueError):  # A loop's carry and a cond refuse a new variable.
        jax.eval_shape(functools.partial(call, report), state, shapes)
        folds = reported
    if repeated:
        raise ValueError(
            f"init_caches: the model calls the streaming layer {_path(model, min(repeated))} "
            "twice, but it holds one cache. Give each place in the model a layer of its own. If "
            "the calls are a loop over frames, call that layer's init_cache instead."
        )
    if all(fold is None for fold in folds.values()):
        raise ValueError(
            f"init_caches: this call of {type(model).__name__} reaches no StreamingTemporalShift, "
            "so nothing would stream. Put one in the place of each TemporalShift(causal=True)."
        )
    for number, layer in enumerate(_streaming_layers(model)):
        if (fold := folds.get(number)) is not None:
            # With no mesh set there are no devices to place it on, and the first step will.
            sharding = None if jax.sharding.get_abstract_mesh().empty else fold.sharding
            layer.fold = nnx.Cache(jnp.zeros(fold.shape, fold.dtype, out_sharding=sharding))


def _streaming_layers(model: nnx.Module) -> list[StreamingTemporalShift]:
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, StreamingTemporalShift)]


def _path(model: nnx.Module, number: int) -> str:
    layer = _streaming_layers(model)[number]
    path = next(path for path, node in nnx.iter_graph(model) if node is layer)
    return ".".join(map(str, ("model", *path)))
