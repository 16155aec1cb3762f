"""Distinct indices by weight, where no scores are needed.

Skipping the repeats among draws with replacement leaves successive draws without replacement.
That needs no clock for each item and no sort, but suits only rows that few items do not dominate.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample import _bits, _race, _tree, _urn
from jaxsample._bits import Seed
from jaxsample._checks import Check, enforce
from jaxsample._faults import Fault, Report, worst
from jaxsample._inputs import pick
from jaxsample._mesh import compiled
from jaxsample._rows import in_any_lane, map_rows, varying_like
from jaxsample._schedule import prefix_sum, settle
from jaxsample._tree import Tree
from jaxsample._weights import Weights

_FEWEST = 4096  # below this the race is quick enough, and compiles in half the time
_MOST_REPEATS = 0.6


def checked_draw(
    key: Array, weights: Weights, shape: tuple[int, ...], check: Check, allow_short: bool = False
) -> Array:
    """With `allow_short`, the slots after a row's last drawable item hold `BAD_INDEX`."""
    k = math.prod(shape)
    _race.require_room(k, weights.size)
    outcome = _draw(key, weights, shape, allow_short)
    return enforce("choice", outcome, check, functools.partial(_race.locate, weights, k))


@compiled("shape", "allow_short")
def _draw(
    key: Array, weights: Weights, shape: tuple[int, ...], allow_short: bool
) -> tuple[Array, Report]:
    """`[*batch, *shape]` indices in the order drawn."""
    seed, tree, k = _bits.seed_of(key), _tree.build(weights), math.prod(shape)
    race, quicker = (functools.partial(f, seed, k=k) for f in (_race.first, _by_the_quicker_method))

    def draw_row(number: Array, row: Tree) -> tuple[Array, Array]:
        if not _FEWEST <= k <= weights.size // 4:
            return race(number, row)
        # Only a CPU sorts slowly enough to be worth a loop whose length depends on the draws.
        return lax.platform_dependent(number, row, cpu=quicker, default=race)

    indices, faults = map_rows(draw_row, weights.batch_shape, tree)
    if allow_short:
        faults = jnp.where(faults == Fault.TOO_FEW, 0, faults)
    return indices.reshape(weights.batch_shape + shape), worst(faults)


def _by_the_quicker_method(seed: Seed, number: Array, tree: Tree, k: int) -> tuple[Array, Array]:
    # No k items hold more than sqrt(k * sum(p**2)) of the mass.
    squares = _tree.sum_blocks(tree.weights.values, lambda x: (tree.mass_of(x) / tree.total) ** 2)
    is_diffuse = (k * squares.sum() <= _MOST_REPEATS**2) & (tree.faults() == 0)
    skipped = _skip_repeats(seed, number, tree, k, is_diffuse)

    def race() -> tuple[Array, Array]:
        raced, fault = _race.first(seed, number, tree, k)
        return jnp.where(is_diffuse, skipped, raced), fault

    return lax.cond(in_any_lane(~is_diffuse), race, lambda: (skipped, tree.faults()))


def _skip_repeats(seed: Seed, number: Array, tree: Tree, k: int, is_wanted: Array) -> Array:
    size = tree.weights.size
    at_once = math.ceil(k * (1.02 + 1.5 * k / size) / 64) * 64  # mostly enough for one round
    height = _urn.cheapest_height(tree.weights, at_once)

    def draw_more(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, done, first_seen, found = state
        turns = done + _bits.counters((at_once,))
        items = settle(_urn.draw_from_tree(tree, seed, (turns, number), (), height))
        first_seen = first_seen.at[items].min(turns, mode="drop", wrap_negative_indices=False)
        is_new = settle(pick(first_seen, items) == turns)
        counts = count + prefix_sum(is_new.astype(np.int32))
        places = found.at[jnp.where(is_new, counts - 1, k)]
        found = places.set(items, mode="drop", wrap_negative_indices=False)
        return counts[-1], done + at_once, first_seen, found

    never = jnp.full(size, np.uint32(2**32 - 1))
    start = jnp.int32(0), jnp.uint32(0), never, jnp.zeros(k, np.int32)
    state = tuple(varying_like(part, seed, number, tree) for part in start)
    return lax.while_loop(lambda state: is_wanted & (state[0] < k), draw_more, state)[-1]
