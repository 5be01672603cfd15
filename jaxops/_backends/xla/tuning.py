"""The sizes at which the XLA compositions switch from one method to another."""

import jax

# A long sum is added in blocks, of SERIAL_ROWS edges at first, which grow to LONGEST_BLOCK with the
# input. 2^20 rows of 0.1 then sum to within 1.4e-5.
SERIAL_ROWS = 1024
LONGEST_BLOCK = 4096
SPARE_STRIDE = 128  # one edge in this many has a spare row

# Off a CPU sums are within 0.1%. This many equal terms, added in turn, are at worst 0.097% off.
ACCELERATOR_TERMS = 65_536

# A CPU or TPU samples one id in a stride, and uses spare rows only if HUB_HITS samples are equal. A
# CPU misses a segment of 10,000 rows with probability 1e-7, and flags one of 256 with 1e-9. On a
# TPU both sizes are four times as large.
CPU_HUB_STRIDE = 256
TPU_HUB_STRIDE = 1024
HUB_HITS = 12

# Against rounding drift on a CPU, and queues of atomic operations for unsorted ids on a GPU, rows
# are scattered into copies of the table, so that each row of each copy gets this many on average.
# Fewer than FEWEST_COPIES are not worth the pass that joins them.
ROWS_PER_SLOT = 64
FEWEST_COPIES = 4

# A CPU scatters rows of over this many features into spare rows that are a table of their own.
NARROW = 16

# On an H200, masked reductions of sorted rows beat a scatter, whose atomic operations queue: for a
# softmax, for a large call on scalars, and for segments that average over LONG_SEGMENT rows. Of
# blocks from 8 to 1024 rows, DENSE_BLOCK was the fastest on an H100.
LONG_SEGMENT = 256
DENSE_BLOCK = 32
DENSE_LEVELS = 3

# A scan takes its rows in blocks, whose steps are unrolled. Longer blocks save a GPU launches, but
# compile quickly only where there is no decay.
CPU_SCAN_BLOCK = 8
GPU_DECAY_BLOCK = 4
GPU_SUM_BLOCK = 16
# On a GPU, wide rows are joined in pairs this many times before they go in blocks.
GPU_PAIRED_LEVELS = 4
# A shift takes a scan for each place, up to this many. A longer one sorts the ids.
MOST_SCANS = 16
# A CPU takes up to this many rows, or blocks, one at a time, which compiles faster.
LOOPED_ROWS = 256
LOOPED_BLOCKS = 16_384

# How many gathered values are held at once where XLA does not fuse the gather into the scatter: a
# cache's worth on a CPU, a full launch elsewhere.
CPU_CHUNK = 2**18
ACCELERATOR_CHUNK = 2**23
SYMBOLIC_CHUNKS = 32

# Up to this many best rows of each segment are found one at a time, where a sort is slow (a CPU) or
# would gather the rows (several devices). On a CPU, a sort of 10^6 rows costs as much as 60 rounds.
MOST_ROUNDS = 32

# Rows that share a matrix are multiplied in blocks. On a CPU, blocks of 256 to LONGEST_PRODUCT rows
# ran at the speed of one dense product. Up to FEW_PRODUCTS products, a matrix for each row is
# faster than finding the blocks.
LONGEST_PRODUCT = 1024
SYMBOLIC_BLOCK = 64
FEW_PRODUCTS = 2**16

# Off a CPU, a call multiplies all its blocks in up to 1 + FEW_STEPS products, if they hold no more
# than HELD_MATRICES of its matrices do, and no more than HELD_VALUES or HELD_TABLES times all its
# matrices. So only wide layers copy their rows.
FEW_STEPS = 6
HELD_MATRICES = 2**11
HELD_VALUES = 2**28
HELD_TABLES = 4
# An H100 does about this many multiply-adds in the time that it takes to move one value.
PRODUCTS_PER_VALUE = 240

# `ragged_dot` spends a tile of rows on each group, holds a sorted copy of the rows, and adds a
# group's tiles in turn. Beyond these sizes a TPU takes blocks.
MOST_RAGGED_GROUPS = 1024
MOST_RAGGED_ROWS = 2**22

# XLA leaves a false `indices_are_sorted` undefined. Up to this JAX, its CUDA scatter uses the flag
# only to merge equal neighbours before an atomic update, which is right in any order.
MAY_HINT = jax.__version_info__ <= (0, 12, 1)

# A GPU scatters rows of more features than this plainly. With `indices_are_sorted` a warp holds a
# whole row, which spills to local memory (openxla/xla#22233), and such rows fill the card anyway.
WIDE = 1024
