"""The few array kernels that the segment ops are made of: signatures and derivatives.

A kernel here is a description of a call. The back ends compute it.
"""

from jaxops._kernels.carry import Carry, compose, decayed
from jaxops._kernels.check import Check
from jaxops._kernels.contraction import (
    EdgeContraction,
    Reduction,
    broadcast,
    broadcast_each,
    total,
    total_each,
)
from jaxops._kernels.count import Count
from jaxops._kernels.cumsum import Cumsum
from jaxops._kernels.extremum import Extremum, extreme
from jaxops._kernels.kernel import Axes, Fill, Grouping, Kernel, Results, Run, Sortedness
from jaxops._kernels.matmul import Matmul
from jaxops._kernels.mean import Mean
from jaxops._kernels.multilinear import Multilinear
from jaxops._kernels.normalize import normalized
from jaxops._kernels.order import Argsort, Rank, Select, SortKernel, Top
from jaxops._kernels.product import Product
from jaxops._kernels.shift import Shift
from jaxops._kernels.softmax import Softmax, SoftmaxJacobian
from jaxops._kernels.split import MeshAxes, Split
from jaxops._kernels.variance import Variance, unit_for
