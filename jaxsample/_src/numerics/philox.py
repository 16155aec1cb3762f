"""The library's only source of random bits, the counter-based generator Philox4x32-10.

Philox (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011) maps a 64-bit key and
four 32-bit counter words to four random 32-bit words. The key comes from the raw data of the
caller's JAX key. Three counter words say which draw is meant, and the fourth is a `Purpose`.

The result is an integer function of the key and the counter alone, so no JAX setting, version or
batching rule can change it.

Four words cost ten rounds of two multiplications each. Any counter can be evaluated directly,
because there is no state to advance.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsample._src.backend import device_schedules
from jaxsample._src.backend.jax_export import exportable
from jaxsample._src.backend.uint32_ops import mulhi, word_primitive

Words = tuple[Array, ...]
"""Arrays of uint32 words."""

# The published constants: two multipliers, and what each round adds to the two key words.
_MULTIPLIERS = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
_KEY_STEPS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)


@exportable
class Seed(NamedTuple):
    """A 64-bit Philox key, as two uint32 words."""

    first: Array
    second: Array


class Purpose(enum.IntEnum):
    """The last counter word, which gives each use of one seed its own random words.

    Two uses may share a purpose only if they never meet with the same seed and counters. Otherwise
    add one. Never renumber them: shuffles and `streams.Uniform` must give the same indices in every
    release.
    """

    KEY = 0x6A730000  # folding a long JAX key into a seed
    UNIFORM = 0x6A730001  # a uniform index
    SWAP = 0x6A730002  # a step of Fisher-Yates
    ROTATE = 0x6A730003  # a pair of Feistel rounds
    TREE = 0x6A730004  # one level of a tree descent
    ALIAS_POOL = 0x6A730005  # a draw from an alias pool
    GUMBEL = 0x6A730006  # the noise of Gumbel top-k
    SERIES = 0x6A730007  # the seed of one series of a stream's epochs
    EPOCH = 0x6A730008  # the seed of a stream's epoch
    CYCLE = 0x6A730009  # the seed of one cycle through a shuffle
    SETTING = 0x6A73000A  # a stream's setting for one step
    ITEM = 0x6A73000B  # the seed that a stream hands out with an item
    ROOT = 0x6A73000C  # the root's score in stochastic beam search
    STEP = 0x6A73000D  # the key of one step of beam search
    ROW = 0x6A73000E  # the seed of one row of a batch
    STRATUM = 0x6A73000F  # a point within a stratum
    WINDOW = 0x6A730010  # a window of an episode
    BLEND = 0x6A730011  # interleaving a mixture's sources
    SHARD = 0x6A730012  # the key of one device's shard of a row
    TIE = 0x6A730013  # the shuffle that breaks ties in top-k
    REGROUP = 0x6A730014  # regrouping a cycle's items in balanced batches
    BATCH = 0x6A730015  # the seed of one batch of draws whose repeats are rejected


def _rounds(product: Callable[..., tuple[Array, Array]], *key_and_counter: Array) -> Words:
    """Apply the ten rounds. `product` returns the high and low words of a multiplication."""
    key0, key1, a, b, c, d = key_and_counter
    for _ in range(10):
        (a_high, a_low), (c_high, c_low) = product(a, _MULTIPLIERS[0]), product(c, _MULTIPLIERS[1])
        a, b, c, d = c_high ^ b ^ key0, c_low, a_high ^ d ^ key1, a_low
        key0, key1 = key0 + _KEY_STEPS[0], key1 + _KEY_STEPS[1]
    return a, b, c, d


def _philox(*key_and_counter: Array) -> Words:
    """Compute Philox with 32-bit arithmetic only."""
    return _rounds(lambda x, multiplier: (mulhi(x, multiplier), x * multiplier), *key_and_counter)


def _philox_in_64_bits(*key_and_counter: Array) -> Words:
    """The CPU's form of `_philox`, in which one uint64 multiplication gives both words.

    Only the low 32 bits of each result are valid, and `word_primitive` keeps only those.
    """

    def product(x: Array, multiplier: Array) -> tuple[Array, Array]:
        # The upper 32 bits of `x` are junk. That does no harm to XOR or addition, but would spoil
        # the product's high word.
        whole = (x & (2**32 - 1)) * multiplier
        return whole >> 32, whole

    return _rounds(product, *key_and_counter)


philox = word_primitive(_philox, _philox_in_64_bits, results=4, job=device_schedules.PHILOX_ROUNDS)


def random_words(
    seed: Seed, purpose: Purpose, a: ArrayLike = 0, b: ArrayLike = 0, c: ArrayLike = 0
) -> Words:
    """Return four random uint32 arrays for the counters `a`, `b` and `c`, which broadcast."""
    return philox(*seed, a, b, c, purpose.value)


def derive_seed(seed: Seed, purpose: Purpose, *counters: ArrayLike) -> Seed:
    """Return an unrelated seed for each value of up to three counters, like `fold_in`."""
    return Seed(*random_words(seed, purpose, *counters)[:2])


def seed_of(key: Array) -> Seed:
    """Reduce one typed or raw JAX key, of any implementation, to a 64-bit seed.

    The key's first two words are the seed. Any other words are folded in, two at a time.
    """
    typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    data = jax.random.key_data(key) if typed else key
    if data.dtype != np.uint32 or data.ndim == 0:
        raise TypeError(f"key must be a PRNG key such as jax.random.key(0), got {key.dtype}")
    if data.ndim != 1:
        raise ValueError(f"expected a single key, got shape {key.shape}; use jax.vmap for many")
    parts: list[Any] = list(data)
    if len(parts) % 2:
        parts.append(np.uint32(0))
    seed = Seed(*parts[:2])
    for start in range(2, len(parts), 2):
        seed = derive_seed(seed, Purpose.KEY, *parts[start : start + 2])
    return seed
