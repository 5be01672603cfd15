"""The layer that looks up and reduces bags of tokens."""

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from flax_layers import _embedding
from flax_layers._arguments import Ids, Sharding, check_parameters
from flax_layers.linen._base import SegmentLayer


class EmbeddingBag(SegmentLayer):
    """Looks tokens up and reduces each bag of them, as `torch.nn.EmbeddingBag` does.

    It never holds a row for each token. An empty bag gives zeros. A negative token is padding.
    One beyond the table raises or, if it is traced, makes its bag NaN.

    Examples:
        >>> table = {"params": {"embedding": jnp.array([[9.0], [1.0], [3.0]])}}
        >>> EmbeddingBag(3, 1, padding_idx=0).apply(table, jnp.array([[1, 2], [2, 0]])).tolist()
        [[2.0], [3.0]]

    Attributes:
        num_embeddings: Rows of the table.
        features: Columns of the table.
        mode: `"sum"`, `"mean"`, `"max"`, or `"weighted_mean"`, which divides the weighted sum by
            the total of the weights and gives zeros where that is 0.
        padding_idx: A token that is left out of every bag. Its row starts as zeros and gets no
            gradient. A negative value counts from the end of the table.
        dtype: The dtype of the result. By default that of the table.
        param_dtype: The dtype of the table.
        embedding_init: The initialiser of the table, `embedding`.
    """

    num_embeddings: int
    features: int
    mode: str = "mean"
    padding_idx: int | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    embedding_init: Initializer = _embedding.default_init

    def __post_init__(self) -> None:
        self.num_embeddings, self.features, self.mode, self.padding_idx = _embedding.check_settings(
            self.num_embeddings, self.features, self.mode, self.padding_idx
        )
        check_parameters(
            "EmbeddingBag", self.dtype, self.param_dtype, embedding_init=self.embedding_init
        )
        super().__post_init__()

    def setup(self) -> None:
        def initialise(key: jax.Array) -> jax.Array:
            # The table may come in a box of partitioning metadata.
            box = self.embedding_init(key, (self.num_embeddings, self.features), self.param_dtype)
            return jax.tree.map(lambda table: _embedding.zero_row(table, self.padding_idx), box)

        self.embedding = self.param("embedding", initialise)

    def __call__(
        self,
        tokens: ArrayLike,
        segment_ids: Ids | None = None,
        num_segments: int | None = None,
        *,
        weights: ArrayLike | None = None,
        out_sharding: Sharding = None,
    ) -> jax.Array:
        """Returns one row a bag. Without `segment_ids`, each row of 2-D `tokens` is a bag.

        `weights` has the shape of `tokens` and needs `mode="sum"` or `"weighted_mean"`.
        """
        options = self._options(out_sharding)
        return _embedding.embedding_bag(
            self, self.embedding, tokens, segment_ids, num_segments, weights, options
        )
