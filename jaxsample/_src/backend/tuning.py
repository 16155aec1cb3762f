"""Every constant that was chosen for speed or memory, with its reason.

They were measured on a CPU. None of them changes a distribution, but those under "Folds" and
"Choosing a sampling method" change which values a key gives. Constants that fix a stable order or a
saved layout are not tuning, and stay with their algorithms. `device_schedules` says what each
device runs.
"""

# Storing arrays on a CPU

# A kernel of fewer elements runs on one thread, and vectorises whatever its shape.
THREADED_KERNEL_SIZE = 512
# A length that is a multiple of this still vectorises after it has been split over threads.
VECTOR_MULTIPLE = 64
# A shorter last axis vectorises badly, so the array is stored transposed.
MIN_VECTORISED_AXIS = 32

# Prefix sums, sorting and top-k

# A shorter `cumsum` compiles to one or two kernels, which is quicker than a loop.
MIN_SCALAR_LOOP_LENGTH = 32
# Below this length, a comparison sort is quicker than the passes of a radix sort.
MIN_RADIX_SORT_LENGTH = 256
# Many rows up to this length are ranked by comparing all pairs, which vectorises across the rows.
MAX_ALL_PAIRS_LENGTH = 48
# `lax.top_k` keeps a heap of k scores. It is quick in any row if the heap is tiny. A small heap is
# quick too, if the row is so much longer than the heap that most scores never enter it.
TINY_HEAP = 256
SMALL_HEAP = 4096
MIN_ITEMS_PER_HEAP_SLOT = 48
# A top-k with a tie breaker seldom runs, so up to this k it uses heaps, which compile quickest.
MAX_TIE_BREAKING_HEAP = 2**14
# For a larger k, scores under an estimated threshold are dropped before the sort. That repays its
# extra passes only in a long row, and only if most of the row is dropped.
MIN_FILTERED_LENGTH = 2**14
MIN_FILTERED_ITEMS_PER_RESULT = 3
# The threshold is estimated from a sample of the scores, the probes. These two limit its size.
MAX_THRESHOLD_PROBES = 8192
MIN_ITEMS_PER_PROBE = 8
# A threshold that lets too few scores pass costs a full sort. So it is set later among the probes
# by a margin of this many standard deviations, plus a few probes in case very few are expected.
THRESHOLD_DEVIATIONS = 3.5
THRESHOLD_SPARE_PROBES = 4
# So does one that lets too many pass. There is room for this many margins, and a few more probes.
CAPACITY_MARGINS = 2.2
CAPACITY_SPARE_PROBES = 8
# On a mesh, top-k can sort the maxima of blocks, and then the items of the best blocks. Those two
# sorts beat one sort of the whole row only if the row is much longer than k.
MIN_BLOCKED_ITEMS_PER_RESULT = 16

# Trees

# A tree level below this size is padded with zeros, so that the next `PADDED_LEVELS` levels divide
# it evenly. A remainder needs one more kernel to be compiled, but padding a large level copies it.
MAX_PADDED_LEVEL_SIZE = 2**15
PADDED_LEVELS = 3
# A `SumTree` level up to this size is quicker to recompute whole than to update node by node.
MAX_RECOMPUTED_LEVEL_SIZE = 64

# Folds

# A fold adds up to this many slices. More would save a level, but each level would compile slower.
MAX_FOLD_SLICES = 16
# In rows of these lengths, 16 slices are too short and too far apart for a processor to prefetch. A
# shorter row fits one page of memory, and a longer one has slices of a page or more.
ROW_LENGTHS_WITH_FEWER_SLICES = range(2**10 + 1, 2**14)
FEWER_FOLD_SLICES = 8
# A slice's length is a multiple of this, so that no scalar loop follows the vectorised one.
FOLD_VECTOR_LENGTH = 16
# One kernel chooses among this many masses quicker than they could be folded first.
MAX_UNFOLDED_LENGTH = 64
# Fewer weights stay in the cache, so a second read costs less than the kernels that would avoid it.
MIN_ITEMS_TO_SKIP_ROW_MAX = 2**18
# In shorter rows the first fold is so large a part of the row that testing it saves nothing.
MIN_LENGTH_TO_SKIP_ROW_MAX = 256

# Choosing a sampling method

# Several draws from a row use folds only if the row has this many items for each draw.
MIN_ITEMS_PER_FOLDED_DRAW = 256
# The costs of an alias pool, in units of one draw descending one level of a tree.
POOL_FIXED_COST = 10_000
POOL_COST_PER_ITEM = 3
POOL_COST_PER_DRAW = 0.8
# Gumbel top-k can rank blocks first, and then the items of the best blocks. Such an item costs this
# many times as much as a block does, because it must be gathered.
GATHERED_ITEM_COST = 2
# A row this long is enough work for a kernel, so log scores rank such rows one at a time.
MIN_LENGTH_TO_RANK_ALONE = 2**15
# For fewer distinct draws, Gumbel top-k is as quick as rejection.
MIN_DRAWS_FOR_REJECTION = 4096
# Rejection wastes too many draws on repeats unless k is a small part of the n items.
MIN_ITEMS_PER_REJECTION_DRAW = 4
# Rejection makes k draws in this many batches. Fewer would waste more of the last one.
REJECTION_BATCHES = 6
# Setting up a round of rejection takes about as long as one draw for this many items.
ITEMS_PER_TOLERATED_REPEAT = 64
# A `SumTree` hands a batch to the ordinary categorical draw, which costs O(n) to set up, if the
# batch is large enough to repay that.
MIN_BULK_PRIORITY_DRAWS = 1024
MAX_ITEMS_PER_BULK_DRAW = 32

# Markov chains

# From this many chains on, each step has enough work to repay starting its kernels.
MIN_LOCKSTEP_CHAINS = 48
# A longer path makes its random words a stretch at a time. All at once, they would take four times
# the memory of the path itself.
MAX_UNBROKEN_PATH_LENGTH = 2**19
PATH_STRETCH_LENGTH = 2**16
# When there are few chains, they take this many steps between tests of whether they have reached a
# target. Testing after every step would take longer than the steps do.
STEPS_PER_ARRIVAL_TEST = 256
# More targets than this are looked up in a table of all states, rather than compared one by one.
MAX_COMPARED_TARGETS = 8

# Compiling less often

# Past this size, padding an array to a power of two would waste too much memory.
MAX_DOUBLED_SIZE = 2**22
# A loader's weights are padded to the first of these lengths that holds them. They are few because
# each takes a second or two to compile, whereas the padding costs a few milliseconds a pass.
WEIGHTS_CAPACITIES = 2**15, 2**18, 2**20
# Up to this length, a loader without replacement ranks as many items as its method would ever be
# chosen for. A new `num_samples` then compiles only if it needs another method.
MAX_CHEAPLY_RANKED_LENGTH = 2**18
# The library keeps at most this many compiled programs. Each holds up to 10 MB and 200 of the
# process's memory maps, and Linux allows 65,530 of those.
MAX_KEPT_PROGRAMS = 200
# Up to this many shuffled positions, an eager call passes the number of items as data, so that a
# new number compiles nothing. For more, code that is compiled for one size repays its compilation.
MAX_POSITIONS_WITH_TRACED_SIZE = 4096
# A list of episodes is padded to at least this length, so that a short one compiles only once.
MIN_EPISODE_CAPACITY = 2**12
# A batch axis that is symbolic, for `jax.export`, gets the method that suits this size.
TYPICAL_BATCH_SIZE = 256

# Reading streams

# A batch that spans epochs is read this many positions at a time, so a short epoch wastes little.
ENDLESS_READ_WINDOW = 256
# A host loader gets positions in chunks of one shape, so that nothing compiles twice. A chunk is
# filled a piece at a time, so that a short epoch computes only the pieces that it needs.
CHUNK_PIECE_SIZE = 2**13
PIECES_PER_CHUNK = 4
# Draws from data that changes are often discarded, so they are computed in smaller pieces.
LIVE_CHUNK_PIECE_SIZE = 256
PIECES_PER_LIVE_CHUNK = 32
# Settings are drawn for this many steps in one call, which spreads the cost of the call.
SETTINGS_PER_CHUNK = 2**10
