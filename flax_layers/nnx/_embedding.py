"""The layer that looks up and reduces bags of tokens."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from flax_layers import _embedding
from flax_layers._arguments import Ids, Sharding, check_parameters
from flax_layers.nnx._base import SegmentLayer


class EmbeddingBag(SegmentLayer):
    """Looks tokens up and reduces each bag of them, as `torch.nn.EmbeddingBag` does.

    Examples:
        >>> from flax import nnx
        >>> layer = EmbeddingBag(3, 1, padding_idx=0, rngs=nnx.Rngs(0))
        >>> layer.embedding[...] = jnp.array([[9.0], [1.0], [3.0]])
        >>> layer(jnp.array([[1, 2], [2, 0]])).tolist()
        [[2.0], [3.0]]
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        mode: str = "mean",
        padding_idx: int | None = None,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        embedding_init: Initializer = _embedding.default_init,
        implementation: str | None = None,
        deterministic: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(implementation, deterministic)
        settings = _embedding.check_settings(num_embeddings, features, mode, padding_idx)
        self.num_embeddings, self.features, self.mode, self.padding_idx = settings
        check_parameters("EmbeddingBag", dtype, param_dtype, embedding_init=embedding_init)
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.embedding = nnx.Param(embedding_init(rngs.params(), settings[:2], param_dtype))
        self.embedding[...] = _embedding.zero_row(self.embedding[...], self.padding_idx)

    def __call__(
        self,
        tokens: ArrayLike,
        segment_ids: Ids | None = None,
        num_segments: int | None = None,
        *,
        weights: ArrayLike | None = None,
        out_sharding: Sharding = None,
    ) -> jax.Array:
        """Returns one row a bag. Without `segment_ids`, each row of 2-D `tokens` is a bag."""
        options = self._options(out_sharding)
        return _embedding.embedding_bag(
            self, self.embedding[...], tokens, segment_ids, num_segments, weights, options
        )
