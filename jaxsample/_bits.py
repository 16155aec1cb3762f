"""The one source of random words, and their conversion to numbers.

Words come from Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3",
2011), keyed by the raw data of the caller's key. They are a function of a counter, so no JAX
setting, version or batching rule can change them.
"""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsample._export import exportable, is_symbolic
from jaxsample._native import elementwise, mulhi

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
    URN = 0x6A730005
    RACE = 0x6A730006
    SERIES = 0x6A730007
    EPOCH = 0x6A730008
    LAP = 0x6A730009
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


philox = elementwise(_philox, _philox_natively, results=4)


def words(
    seed: Seed, purpose: Purpose, a: ArrayLike = 0, b: ArrayLike = 0, c: ArrayLike = 0
) -> Words:
    """Four random uint32 arrays, addressed by up to three counters that broadcast."""
    return philox(*seed, a, b, c, purpose.value)


def derive(seed: Seed, purpose: Purpose, *counters: ArrayLike) -> Seed:
    """An unrelated seed for each value of the counters."""
    return Seed(*words(seed, purpose, *counters)[:2])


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
        seed = derive(seed, Purpose.KEY, *parts[start : start + 2])
    return seed


def as_word(value: ArrayLike) -> Array:
    return jnp.asarray(value, dtype=np.uint32)


def counters(shape: tuple[int, ...]) -> Array:
    """0, 1, 2, ... laid out in `shape`."""
    if not is_symbolic(*shape) and math.prod(shape) > 2**32:
        raise ValueError(f"shape {shape} is past the limit of 2**32 elements in one call")
    return lax.iota(np.uint32, math.prod(shape)).reshape(shape)


def scale(high: Array, low: Array, bound: ArrayLike) -> tuple[Array, Array, Array]:
    """The 64-bit fraction 0.high:low times `bound`: the whole part, then two fraction words.

    For random words the whole part is uniform below `bound`, to within 2**-64.
    """
    bound = as_word(bound)
    carried = mulhi(low, bound)
    middle = high * bound + carried
    return mulhi(high, bound) + (middle < carried).astype(np.uint32), middle, low * bound


def unit(high: Array, low: Array) -> Array:
    """The fraction 0.high:low as a float32, with full relative precision down to 2**-40."""
    return (high.astype(np.float32) + low.astype(np.float32) * 2.0**-32) * 2.0**-32


def exponential(high: Array, low: Array) -> Array:
    """A standard exponential that is positive, finite, and precise in both tails."""
    # The top bit picks a half of the distribution, and the rest is the distance from its end.
    tail = unit(high & np.uint32(2**31 - 1), low | np.uint32(1))
    upper = high >= np.uint32(2**31)
    # XLA's log1p costs a second logarithm; near zero its series is as good.
    series = tail * (1 + tail * (1 / 2 + tail * (1 / 3 + tail * (1 / 4 + tail * (1 / 5)))))
    return jnp.where(~upper & (tail < 1 / 16), series, -jnp.log(jnp.where(upper, tail, 1 - tail)))
