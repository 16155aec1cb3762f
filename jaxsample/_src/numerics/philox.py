"""The one source of random words, and their conversion to numbers.

Words come from Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3",
2011), keyed by the raw data of the caller's key. They are a function of a counter, so no JAX
setting, version or batching rule can change them.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsample._src.backend.export import exportable
from jaxsample._src.backend.word_ops import mulhi, word_primitive

Words = tuple[Array, ...]

_MULTIPLIERS = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
_KEY_STEPS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)


@exportable
class Seed(NamedTuple):
    """A 64-bit Philox key."""

    first: Array
    second: Array


class Purpose(enum.IntEnum):
    """The last counter word, which keeps the uses of one seed apart.

    The values are part of the stable streams: add to them, and never renumber.
    """

    KEY = 0x6A730000
    UNIFORM = 0x6A730001
    SWAP = 0x6A730002
    ROTATE = 0x6A730003
    TREE = 0x6A730004
    ALIAS_POOL = 0x6A730005
    GUMBEL = 0x6A730006
    SERIES = 0x6A730007
    EPOCH = 0x6A730008
    CYCLE = 0x6A730009
    SETTING = 0x6A73000A
    ITEM = 0x6A73000B
    ROOT = 0x6A73000C
    STEP = 0x6A73000D
    ROW = 0x6A73000E
    STRATUM = 0x6A73000F
    WINDOW = 0x6A730010
    BLEND = 0x6A730011
    SHARD = 0x6A730012
    TIE = 0x6A730013
    REGROUP = 0x6A730014


def _rounds(product: Callable[..., tuple[Array, Array]], *key_and_counter: Array) -> Words:
    first, second, a, b, c, d = key_and_counter
    for _ in range(10):
        (a_high, a_low), (c_high, c_low) = product(a, _MULTIPLIERS[0]), product(c, _MULTIPLIERS[1])
        a, b, c, d = c_high ^ b ^ first, c_low, a_high ^ d ^ second, a_low
        first, second = first + _KEY_STEPS[0], second + _KEY_STEPS[1]
    return a, b, c, d


def _philox(*key_and_counter: Array) -> Words:
    return _rounds(lambda x, multiplier: (mulhi(x, multiplier), x * multiplier), *key_and_counter)


def _philox_natively(*key_and_counter: Array) -> Words:
    def product(x: Array, multiplier: Array) -> tuple[Array, Array]:
        whole = (x & 2**32 - 1) * multiplier  # the one place where stray upper bits would matter
        return whole >> 32, whole

    return _rounds(product, *key_and_counter)


philox = word_primitive(_philox, _philox_natively, results=4)


def random_words(
    seed: Seed, purpose: Purpose, a: ArrayLike = 0, b: ArrayLike = 0, c: ArrayLike = 0
) -> Words:
    """Four random uint32 arrays, addressed by up to three counters that broadcast."""
    return philox(*seed, a, b, c, purpose.value)


def derive_seed(seed: Seed, purpose: Purpose, *counters: ArrayLike) -> Seed:
    """An unrelated seed for each value of the counters."""
    return Seed(*random_words(seed, purpose, *counters)[:2])


def seed_of(key: Array) -> Seed:
    """The seed of one typed or raw key, of any implementation."""
    typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    data = jax.random.key_data(key) if typed else key
    if data.dtype != np.uint32 or data.ndim == 0:
        raise TypeError(f"key must be a PRNG key such as jax.random.key(0), got {key.dtype}")
    if data.ndim != 1:
        raise ValueError(f"expected a single key, got shape {key.shape}; use jax.vmap for many")
    parts: list[Any] = [*data, *[np.uint32(0)] * (len(data) % 2)]
    seed = Seed(*parts[:2])
    for start in range(2, len(parts), 2):
        seed = derive_seed(seed, Purpose.KEY, *parts[start : start + 2])
    return seed
