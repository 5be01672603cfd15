"""A change of sharding on an explicit mesh. Anywhere else it does nothing."""

import jax


def sharded_like(x: jax.Array, other: jax.Array, *whole: int | None) -> jax.Array:
    """Shards `x` as `other` is, except that every device gets all of the axes in `whole`."""
    sharding = jax.typeof(other).sharding
    names = [None if i in whole else name for i, name in enumerate(sharding.spec.partitions)]
    spec = sharding.spec.update(partitions=names)
    if jax.typeof(x).sharding.spec == spec:
        return x
    return jax.sharding.reshard(x, sharding.update(spec=spec))
