"""`Check`: fails a running program if a count exceeds a limit."""

import jax
import numpy as np

from jaxops._kernels.kernel import Kernel, kernel_dataclass, parameter


@kernel_dataclass
class Check(Kernel):
    """Raises if any of `ids`, which are counts here, exceeds `segments`. Otherwise it gives zeros.

    The limit is the caller's argument `name`. The count is of the `units` that `holder` has.

    XLA moves what is the same in every trip of a loop to before it, where it runs even if the loop
    does not. It never moves a token, so a back end makes the call that raises take a new one.
    """

    CACHEABLE = False  # on a TPU, each host callback needs a channel of its own

    name: str = parameter()
    holder: str = parameter()
    units: str = parameter()
    # Whether to write the message to stderr too. If one device fails while others wait for it in a
    # collective, XLA aborts the process before Python sees the error.
    logs: bool = parameter(default=False)

    def results(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(self.ids.shape, np.int32)]

    def message(self, op: str, count: object) -> str:
        return (
            f"{op}: {self.holder} has {count} {self.units}, which overflows {self.name}="
            f'{self.segments}. Pass {count} or more, or overflow="drop" to lose the rest.'
        )

    def impossible(self, op: str, program: str) -> ValueError:
        return ValueError(
            f"{op}: {program} cannot check at run time whether {self.holder} has more {self.units} "
            f'than {self.name}={self.segments}. Pass overflow="drop" to lose any surplus, or make '
            f"{self.name} as large as the number of rows."
        )
