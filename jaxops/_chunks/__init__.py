"""Runs any function of an edge over chunks of edges, so that only one chunk's values are held.

The derivative of such a loop is the same loop over the function's derivative. So every order holds
one chunk, and adds into its tables in place. A `lax.scan` over a function that closes over the
tables would instead make a whole table's gradient for each chunk.
"""

from jaxops._chunks.function import EdgeFunction, Kind, Port, equations
from jaxops._chunks.loop import Loop
from jaxops._chunks.vjp import run_loop

__all__ = ["EdgeFunction", "Kind", "Loop", "Port", "equations", "run_loop"]
