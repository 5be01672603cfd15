"""What the segment layers have in common."""

from flax import nnx

from flax_layers._arguments import Options, Sharding, check_options


class SegmentLayer(nnx.Module):
    """Holds the keywords that a segment layer passes to its ops."""

    def __init__(self, implementation: str | None, deterministic: bool) -> None:
        check_options(type(self).__name__, implementation, deterministic)
        self.implementation = implementation
        # `train()` and `eval()` overwrite every attribute named `deterministic`, for dropout.
        self.reproducible = deterministic

    def _options(self, out_sharding: Sharding) -> Options:
        return {
            "implementation": self.implementation,
            "deterministic": self.reproducible,
            "out_sharding": out_sharding,
        }
