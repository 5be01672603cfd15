"""What the segment layers have in common."""

import flax.linen as nn

from flax_layers._arguments import Options, Sharding, check_options


class SegmentLayer(nn.Module, kw_only=True):
    """Holds the keywords that a segment layer passes to its ops."""

    implementation: str | None = None
    deterministic: bool = False

    def __post_init__(self) -> None:
        check_options(type(self).__name__, self.implementation, self.deterministic)
        super().__post_init__()

    @nn.nowrap
    def _options(self, out_sharding: Sharding) -> Options:
        return {
            "implementation": self.implementation,
            "deterministic": self.deterministic,
            "out_sharding": out_sharding,
        }
