"""The only private module that `flax_layers` imports: checks that can name a layer in an error."""

from jaxops._arguments import (
    ArrayLike,
    Implementation,
    Ties,
    as_array,
    as_choice,
    as_flag,
    as_int,
    concrete,
    read_array,
)
from jaxops._arrays import accumulator
from jaxops._calls.call import Ids
from jaxops._grouping.segments import as_segments
from jaxops._options import Options, Sharding
from jaxops._segment.pool import PoolType
from jaxops._segment.products import as_precision
from jaxops._sharding.meshes import of_axes
from jaxops._vision.folds import ShiftConvention, read_folds
from jaxops._vision.layout import read_letters
from jaxops._vision.pixel import PixelConvention, read_settings
from jaxops._vision.stream import checked_step
