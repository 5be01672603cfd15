"""`gather_map_reduce` and `gather_map`: any function of an edge, in bounded memory.

The function is traced once, on a *block* of edges. A *chunk* is the blocks that are computed
together, by `vmap`. One chunk is ordinary JAX code. Several are a loop, which is a primitive whose
derivative is the same loop over the function's derivative. So every order holds one chunk, and adds
into its tables in place. A `lax.scan` over a function that closes over the tables would instead
make a whole table's gradient for each chunk.
"""
