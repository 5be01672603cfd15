"""Sizes the caches of a model's streaming layers."""

import contextlib
import functools
from collections.abc import Container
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

    streaming = _streaming_layers(model)
    sizes: dict[str, Any] = {}
    repeated: set[str] = set()

    def trace(storing: Container[str]) -> None:
        """Finds the sizes. Only the layers in `storing` are given their cache while it runs."""
        called: list[StreamingTemporalShift] = []

        def on_call(path: str, layer: StreamingTemporalShift, cache: jax.Array) -> None:
            # A transformation calls a copy of the layer, which only a stored cache leads back from.
            if layer.fold is not None or any(layer is other for other in called):
                repeated.add(path)
            called.append(layer)
            sizes.setdefault(path, jax.typeof(cache))
            if path in storing:
                layer.fold = nnx.Cache(cache)

        def call(state: nnx.State, arrays: dict[int, jax.Array]) -> dict[str, jax.Array]:
            copy: Any = nnx.merge(graph, state, copy=True)
            layers = _streaming_layers(copy)
            for path, layer in layers.items():
                layer.fold, layer._on_start = None, functools.partial(on_call, path)
            inputs = [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
            args, kwargs = nnx.clone(jax.tree.unflatten(tree, inputs))
            copy(*args, **kwargs)
            return {
                path: layer.fold[...] for path, layer in layers.items() if layer.fold is not None
            }

        sizes.update(jax.eval_shape(call, state, shapes))

    try:  # A cache that is stored in its layer gains the axes of every vmap and scan around it.
        trace(streaming)
    except (TypeError, ValueError):  # A loop's carry and a cond refuse a new variable.
        trace(())  # which raises again if the model itself is at fault
        for path in streaming:
            with contextlib.suppress(TypeError, ValueError):
                trace((path,))
    if repeated:
        raise ValueError(
            f"init_caches: the model calls the streaming layer {min(repeated)} "
            "twice, but it holds one cache. Give each place in the model a layer of its own. If "
            "the calls are a loop over frames, call that layer's init_cache instead."
        )
    if not sizes:
        raise ValueError(
            f"init_caches: this call of {type(model).__name__} reaches no StreamingTemporalShift, "
            "so nothing would stream. Put one in the place of each TemporalShift(causal=True)."
        )
    for path, layer in streaming.items():
        if (fold := sizes.get(path)) is not None:
            # With no mesh set there are no devices to place it on, and the first step will.
            sharding = None if jax.sharding.get_abstract_mesh().empty else fold.sharding
            layer.fold = nnx.Cache(jnp.zeros(fold.shape, fold.dtype, out_sharding=sharding))


def _streaming_layers(model: nnx.Module) -> dict[str, StreamingTemporalShift]:
    return {
        ".".join(map(str, ("model", *path))): node
        for path, node in nnx.iter_graph(model)
        if isinstance(node, StreamingTemporalShift)
    }
