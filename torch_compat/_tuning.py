"""Every constant of the torch side that was chosen for speed, with its reason.

None changes a distribution or a sampler's order. The core's constants are in `backend/tuning.py`.
"""

# Up to this many weights and draws, drawing on the host is quicker than crossing to JAX. Such a
# call also gives the same indices in a forked worker as in its parent.
MAX_HOST_DRAW_SIZE = 2**14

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
