"""The XLA back end: every kernel as a composition that runs on every platform."""

from jaxops._backends.xla.rules import XLA
