"""Paths through a prepared chain. Every schedule here gives the same path."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample import _bits
from jaxsample._bits import Purpose, Seed, Words
from jaxsample._export import planned_size
from jaxsample._faults import BAD_INDEX
from jaxsample._inputs import in_range, pick
from jaxsample._rows import in_any_lane, lane_aware, vary_as, varying_like
from jaxsample._schedule import settle
from jaxsample._sparse import SparseUrn
from jaxsample._transition import Origin
from jaxsample._urn import Urn

# With fewer chains than this, a CPU spends longer starting a step's kernels than running them.
_FEW_CHAINS = 48
_LONG = 2**18
_PIECE = 512
_RUN_UP = 96  # dense random rows fail to meet in this many steps about once in 1e8
_STRETCH = 256
_BAD, _NEVER, _NOT_YET = np.arange(2**32 - 3, 2**32, dtype=np.uint32)  # as times of arrival


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    rows: Urn | SparseUrn
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def advance(self, origin: Origin, words: Words) -> Array:
        row, inside = origin.row(self.shape[:-1])
        return jnp.where(inside, self.rows.draw(words, (row,)), BAD_INDEX)


def walk(table: Table, seed: Seed, start: Origin, steps: Array) -> Array:
    """`[steps, *start.states.shape]` states. Actions, if there are any, have that shape."""
    return lane_aware(_walk)(lax.stop_gradient(table), seed, start, steps)


def _walk(lanes: int, table: Table, seed: Seed, start: Origin, steps: Array) -> Array:
    inputs = table, seed, start, steps, _bits.counters(start.states.shape)
    if not _are_few(start.states, lanes):
        return _together(*inputs)
    return lax.platform_dependent(*inputs, cpu=_in_turn, default=_together)


def _are_few(states: Array, lanes: int) -> bool:
    return 0 < planned_size(states.shape) * lanes < _FEW_CHAINS


def first_arrivals(
    table: Table, is_sink: Array, seed: Seed, states: Array, targets: Array, limit: Array
) -> Array:
    """The first step at which `walk`'s path is among the targets, or `limit + 1`."""
    search = lane_aware(_first_arrivals)
    return search(lax.stop_gradient(table), is_sink, seed, states, targets, limit)


def _first_arrivals(
    lanes: int,
    table: Table,
    is_sink: Array,
    seed: Seed,
    states: Array,
    targets: Array,
    limit: Array,
) -> Array:
    # A few chains are walked a stretch at a time, or the loop itself would take longest.
    stretch = _STRETCH if _are_few(states, lanes) else 1

    def arrival(path: Array, steps: Array) -> Array:
        """A bad state or a sink ends a chain too."""
        if targets.dtype == bool:
            has_arrived = pick(targets, path)
        else:
            has_arrived = (path[..., None] == targets.ravel()).any(axis=-1)
        times = jnp.where(has_arrived, jnp.expand_dims(steps, range(1, path.ndim)), _NOT_YET)
        times = jnp.where(in_range(path, table.shape[0]), times, _NOT_YET)
        first = times[0] if len(times) == 1 else times.min(axis=0)
        last = jnp.where(pick(is_sink, path[-1]), _NEVER, _NOT_YET)
        return jnp.minimum(first, jnp.where(in_range(path[-1], table.shape[0]), last, _BAD))

    def is_running(state: tuple[Array, Array, Array]) -> Array:
        done, _, times = state
        return in_any_lane((done < limit.astype(np.uint32)) & (times == _NOT_YET).any())

    def go_on(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        done, states, times = state
        steps = done + _bits.counters((stretch,))
        path = _walk(lanes, table, seed, Origin(states, None), steps)
        return done + stretch, path[-1], jnp.minimum(times, arrival(path, steps + 1))

    start = jnp.uint32(0), states, arrival(states[None], jnp.zeros(1, np.uint32))
    start = vary_as(start, table, seed, targets, limit)
    _, _, times = lax.while_loop(is_running, go_on, start)
    capped = jnp.minimum(times, limit.astype(np.uint32) + 1).astype(np.int32)
    return jnp.where(times == _BAD, BAD_INDEX, capped)


def _together(
    table: Table, seed: Seed, start: Origin, steps: Array, numbers: Array, delays: Any = 0
) -> Array:
    def advance(origin: Origin, step: Array) -> Array:
        return settle(table.advance(origin, _bits.words(seed, Purpose.URN, numbers, step + delays)))

    return _scan(advance, start, steps, table, seed)


def _in_turn(table: Table, seed: Seed, start: Origin, steps: Array, numbers: Array) -> Array:
    is_long = planned_size(steps.shape) >= _LONG
    one: Any = jax.custom_batching.sequential_vmap(_in_pieces if is_long else _step_by_step)
    for _ in numbers.shape:
        one = jax.vmap(one, (None, None, Origin(0, 1), None, 0), out_axes=1)
    return one(table, seed, start, steps, numbers)


def _step_by_step(table: Table, seed: Seed, start: Origin, steps: Array, number: Array) -> Array:
    """One chain, in a scalar loop whose random words are made ahead of it."""
    words = jax.tree.map(settle, _bits.words(seed, Purpose.URN, number, steps))
    return _scan(table.advance, start, words, table, seed)


def _in_pieces(table: Table, seed: Seed, start: Origin, steps: Array, number: Array) -> Array:
    """One chain, cut into pieces that are walked side by side.

    Paths that share their random words stay together once they meet. So if the chain forgets its
    past quickly, a short run-up from any state finds where a piece starts. The result is used only
    if each piece does start where the one before it ends.
    """
    pieces = _bits.counters((math.ceil(len(steps) / _PIECE / 64) * 64,))  # whole vectors of them

    def run(states: Array, firsts: Array, length: int) -> Array:
        offsets = _bits.counters((length,))
        actions = jax.tree.map(lambda x: pick(x, offsets[:, None] + firsts), start.actions)
        return _together(table, seed, Origin(states, actions), offsets, number, firsts)

    def step_by_step() -> Array:
        return _step_by_step(table, seed, start, steps, number)

    # Two run-ups from different states show, at little cost, whether this can work.
    assorted = (pieces % table.shape[0]).astype(np.int32)
    far_apart = jnp.stack(jnp.broadcast_arrays(start.states, assorted))
    starts, others = run(far_apart, pieces * _PIECE - _RUN_UP, _RUN_UP)[-1]
    have_met = (starts == others)[1:].all()
    starts = starts.at[0].set(start.states)

    def side_by_side() -> tuple[Array, Array]:
        path = run(starts, pieces * _PIECE, _PIECE)
        return path.T.ravel()[: len(steps)], (path[-1, :-1] == starts[1:]).all()

    def nothing() -> tuple[Array, Array]:
        return varying_like(jnp.zeros(len(steps), np.int32), starts), have_met

    path, is_joined = lax.cond(have_met, side_by_side, nothing)
    return lax.cond(is_joined, lambda: path, step_by_step)


def _scan(
    advance: Callable[[Origin, Any], Array], start: Origin, noise: Any, *sources: Any
) -> Array:
    def body(states: Array, inputs: tuple[Any, Any]) -> tuple[Array, Array]:
        successors = advance(Origin(states, inputs[0]), inputs[1])
        return successors, successors

    return lax.scan(body, varying_like(start.states, start, *sources), (start.actions, noise))[1]
