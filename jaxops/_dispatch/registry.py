"""The registry of what each back end can compute, and the choice of one for a kernel call."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from jaxops._kernels import Kernel, Results
from jaxops._options import Options

Rule = Callable[[Any, Any], Results]  # of a kernel call and its `Context`
_Rule = TypeVar("_Rule", bound=Rule)


class _Entry(NamedTuple):
    rule: Rule
    unsupported_reason: Callable[[Any, Any], str | None]
    is_faster: Callable[[Any], bool]


# By the kernel's exact type, since a subclass may mean something else, and the back end's name.
_REGISTRY: dict[tuple[type[Kernel], str], _Entry] = {}
BACKENDS: dict[str, "Backend"] = {}


@dataclasses.dataclass(frozen=True)
class Backend:
    """One way to compute kernels on one device's arrays. It needs no derivative or `vmap` rule."""

    name: str
    platform: str | None = None  # that of a compiled back end, which is "native" there
    unavailable_reason: Callable[[], str | None] = lambda: None  # in this installation
    is_default: Callable[[], bool] = lambda: True  # whether `implementation=None` may pick it

    def __post_init__(self) -> None:
        BACKENDS[self.name] = self

    def register(
        self,
        *kinds: type[Kernel],
        unsupported_reason: Callable[[Any, Any], str | None] = lambda kernel, ctx: None,
        is_faster: Callable[[Any], bool] = lambda kernel: True,
    ) -> Callable[[_Rule], _Rule]:
        """Decorates the `rule(kernel, ctx)` that computes these kinds of kernel.

        `unsupported_reason` says why it cannot take a call. `is_faster` says whether it beats XLA
        on a call, which only `implementation=None` asks.
        """

        def add(rule: _Rule) -> _Rule:
            entry = _Entry(rule, unsupported_reason, is_faster)
            _REGISTRY.update({(kind, self.name): entry for kind in kinds})
            return rule

        return add

    def has(self, kernel: Kernel) -> bool:
        return (type(kernel), self.name) in _REGISTRY

    def compute(self, kernel: Kernel, ctx: Options) -> Results:
        return _REGISTRY[type(kernel), self.name].rule(kernel, ctx)


def choose(kernel: Kernel, ctx: Options) -> Backend:
    """The platform's compiled back end if it takes the call and is wanted, and otherwise XLA."""
    backend = next((b for b in BACKENDS.values() if b.platform == (ctx.platform or "")), None)
    if backend is None:
        reason = f"there are no kernels for {', '.join(ctx.platforms)}"
    elif ctx.implementation == "xla" or not (ctx.implementation or backend.is_default()):
        reason = "they were not asked for"
    elif (entry := _REGISTRY.get((type(kernel), backend.name))) is None:
        reason = f"there is no {backend.name.upper()} kernel for {type(kernel).__name__}"
    else:
        reason = entry.unsupported_reason(kernel, ctx) or backend.unavailable_reason() or ""
        if not reason and (ctx.implementation or entry.is_faster(kernel)):
            return backend
    if ctx.implementation == "native":
        raise ValueError(
            f'{ctx.op}: implementation="native" cannot run here: {reason}. '
            'Leave implementation unset, or pass "xla".'
        )
    return BACKENDS["xla"]


def usable(ctx: Options) -> list[str]:
    """The compiled back ends that `choose` may pick in this process."""
    wanted = (b for b in BACKENDS.values() if b.platform == (ctx.platform or ""))
    return [b.name for b in wanted if b.is_default() and not b.unavailable_reason()]


def available_implementations() -> tuple[str, ...]:
    """Returns the values of `implementation` that work in this installation.

    `"xla"` always does. `"native"` does if the CPU kernels were compiled at installation, or if
    the CUDA kernels work. `python -m jaxops` tells the two apart.

    Examples:
        >>> "xla" in jaxops.available_implementations()
        True
    """
    compiled = (backend for backend in BACKENDS.values() if backend.platform)
    return ("native", "xla") if any(not b.unavailable_reason() for b in compiled) else ("xla",)
