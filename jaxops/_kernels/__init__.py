"""The few array kernels that the segment ops are made of: signatures and derivatives.

A kernel here is a description of a call. The back ends compute it.
"""

from jaxops._kernels.contract import Contract, Reduction, broadcast, total
from jaxops._kernels.count import Count
from jaxops._kernels.cumsum import Cumsum
from jaxops._kernels.extremum import Extremum, Ties, extreme
from jaxops._kernels.kernel import Fill, Kernel, Results, Run
from jaxops._kernels.matmul import Matmul
from jaxops._kernels.mean import Mean
from jaxops._kernels.order import Ordering, Rank, Select, Top
from jaxops._kernels.product import Product
from jaxops._kernels.softmax import Softmax
from jaxops._kernels.softmax_jacobian import SoftmaxJacobian
from jaxops._kernels.spread import Spread, unit_for

KERNELS = (
    Contract,
    Count,
    Cumsum,
    Extremum,
    Matmul,
    Mean,
    Product,
    Rank,
    Select,
    Softmax,
    SoftmaxJacobian,
    Spread,
    Top,
)

__all__ = [
    "KERNELS",
    "Contract",
    "Count",
    "Cumsum",
    "Extremum",
    "Fill",
    "Kernel",
    "Matmul",
    "Mean",
    "Ordering",
    "Product",
    "Rank",
    "Reduction",
    "Results",
    "Run",
    "Select",
    "Softmax",
    "SoftmaxJacobian",
    "Spread",
    "Ties",
    "Top",
    "broadcast",
    "extreme",
    "total",
    "unit_for",
]
