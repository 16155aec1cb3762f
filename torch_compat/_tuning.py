"""Every constant of the torch side that was chosen for speed, with its reason.

None changes a distribution or a sampler's order. The core's constants are in `backend/tuning.py`.
"""

# `multinomial` stays on the host up to this many weights and draws. The host is still as quick as
# torch there, and JAX would need dozens of calls to repay compiling.
MAX_HOST_WEIGHTS = 2**21
MAX_HOST_DRAWS = 2**18
# One draw a row compiles several times quicker, so it goes to JAX sooner.
MAX_HOST_WEIGHTS_FOR_ONE_DRAW = 2**20
# From this many draws a row, sorting the uniforms saves more time than it takes.
MIN_SORTED_SEARCHES = 2**10
# Searching blocks first takes a dozen more calls to torch, which only a large input repays.
MIN_ITEMS_FOR_BLOCKS = 2**17
MIN_BLOCK_WIDTH = 8
# `transition` copies the chains' rows and draws on the host if they hold at most this many weights.
MAX_GATHERED_WEIGHTS = 2**18

# JAX gets about this many weights or draws in a call, so that the number of rows compiles nothing.
TILE_SIZE = 2**20
# Rows this short have few possible lengths, and padding them would take longer than the draw.
MAX_UNPADDED_ROW_LENGTH = 64

# How many items a pass computes ahead. After its data has changed it may soon change again, so the
# pass starts from the smaller number, and doubles it with each block.
MIN_ITEMS_AHEAD = 256
MAX_ITEMS_AHEAD = 2**20

# An endless pass over a short epoch computes at most this many epochs in one block.
MAX_EPOCHS_PER_BLOCK = 16

# An endless pass compares its weights with a copy, to notice changes. It does so rarely enough that
# it compares at most this many weights for each item that it yields.
MAX_WEIGHTS_COMPARED_PER_ITEM = 256

# Without batches, a `SegmentSampler` asks for the current lengths once for this many segments.
SEGMENTS_PER_LOOKUP = 64
