"""The largest k of a row of scores, in order, without XLA's slow CPU sort."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._inputs import pick
from jaxsample._mesh import shared_mesh
from jaxsample._mulhi import mulhi
from jaxsample._rows import varying_like
from jaxsample._schedule import prefix_sum

_RADIX_FROM = 256  # below this length a comparison sort is quicker
_HEAP_UP_TO = 4096  # `lax.top_k` is quick while its heap is small
_CUT_FROM = 2**14
_PROBES = 8192


@jax.jit(static_argnames="k")
def top_k(scores: Array, k: int, *tie_breakers: Array) -> Array:
    """The first k of `descending_order(scores, *tie_breakers)`."""
    if _is_spread(scores):
        return descending_order(scores, *tie_breakers)[:k]

    def plainly(*scores: Array) -> Array:
        return descending_order(*scores)[:k] if tie_breakers else lax.top_k(scores[0], k)[1]

    on_cpu = functools.partial(_top_k_on_cpu, k)
    return lax.platform_dependent(scores, *tie_breakers, cpu=on_cpu, default=plainly)


@jax.jit
def descending_order(*scores: Array) -> Array:
    """The stable order of float32 vectors, largest first; later vectors break ties."""
    # Only a plain sort is split along sharded rows; the other forms would gather them.
    if scores[0].size < _RADIX_FROM or _is_spread(scores):
        return _comparison_sort(*scores)
    return lax.platform_dependent(*scores, cpu=_radix_sort, default=_comparison_sort)


def _is_spread(scores: Any) -> bool:
    mesh = shared_mesh(scores)
    return mesh is not None and mesh.size > 1


def _top_k_on_cpu(k: int, *scores: Array) -> Array:
    size = scores[0].size
    if len(scores) == 1 and (k < _RADIX_FROM or (k <= _HEAP_UP_TO and size >= 48 * k)):
        return lax.top_k(scores[0], k)[1]
    if size >= max(3 * k, _CUT_FROM):
        return jax.custom_batching.sequential_vmap(functools.partial(_top_k_above_cut, k))(*scores)
    return descending_order(*scores)[:k]


def _top_k_above_cut(k: int, scores: Array, *tie_breakers: Array) -> Array:
    """Sort only what passes a cut that probes suggest, or everything if they misled."""
    size = scores.size
    probes = min(size // 8, _PROBES)
    golden_steps = lax.iota(np.uint32, probes) * np.uint32(0x9E3779B9)
    probed = pick(scores, mulhi(golden_steps, size).astype(np.int32))
    expected = k / size * probes
    margin = 3.5 * math.sqrt(expected) + 4
    cut = lax.top_k(probed, math.ceil(expected + margin))[0].min()
    capacity = math.ceil((expected + 2.2 * margin + 8) * size / probes)

    def keep_if_above(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        kept, count = state
        return _put(kept, count, index.astype(np.int32)), count + (_get(scores, index) >= cut)

    none = _zeros(capacity + 1, scores)
    kept, count = lax.fori_loop(np.int32(0), np.int32(size), keep_if_above, (none, none[0]))

    def sort_kept() -> Array:
        filled = lax.iota(np.int32, capacity + 1) < count
        parts = [jnp.where(filled, pick(part, kept), -np.inf) for part in (scores, *tie_breakers)]
        return pick(kept, descending_order(*parts)[:k])

    fits = (count >= k) & (count <= capacity)
    return lax.cond(fits, sort_kept, lambda: descending_order(scores, *tie_breakers)[:k])


def _sort_key(scores: Array) -> Array:
    """Words that rise as the scores fall."""
    bits = lax.bitcast_convert_type(scores, np.uint32)
    return jnp.where(bits >> 31 == 0, bits ^ np.uint32(2**31 - 1), bits)


def _comparison_sort(*scores: Array) -> Array:
    indices = lax.iota(np.int32, scores[0].size)
    return lax.sort((*map(_sort_key, scores), indices), num_keys=len(scores))[-1]


@jax.custom_batching.sequential_vmap
def _radix_sort(*scores: Array) -> Array:
    """Least significant digit first. The CPU backend compiles its scalar loops to tight code."""
    size = scores[0].size
    bits = 16 if size >= 2**15 else 8
    order = _zeros(size, scores) + lax.iota(np.int32, size)
    keys = [_sort_key(part) for part in reversed(scores)]
    digits = [(key >> shift & 2**bits - 1) for key in keys for shift in range(0, 32, bits)]
    return lax.scan(
        lambda order, digits: (_counting_sort(order, digits, bits), None),
        order,
        jnp.stack([digit.astype(f"uint{bits}") for digit in digits]),
    )[0]


def _counting_sort(order: Array, digits: Array, bits: int) -> Array:
    """`order`, stably sorted by the digit of each index in it."""

    def tally(counts: Array, digit: Array) -> tuple[Array, None]:
        return _put(counts, digit, _get(counts, digit) + 1), None

    def place(state: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], None]:
        ends, placed = state
        digit = _get(digits, index)
        ends, _ = tally(ends, digit)  # first, because a read before the write would force a copy
        return (ends, _put(placed, _get(ends, digit), index)), None

    counts, _ = lax.scan(tally, _zeros(2**bits, digits), digits)
    (_, placed), _ = lax.scan(place, (prefix_sum(counts) - counts - 1, order), order)
    return placed


def _zeros(size: int, source: Any) -> Array:
    return varying_like(jnp.zeros(size, np.int32), source)


def _get(array: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def _put(array: Array, index: Array, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)
