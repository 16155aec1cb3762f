"""Paths through a prepared chain. Every schedule here gives the same path."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.algorithms.alias_pool import AliasPool
from jaxsample._src.backend import platforms, tuning
from jaxsample._src.backend.buffers import materialize
from jaxsample._src.backend.export import planned_size
from jaxsample._src.backend.indexing import counters, gather_clipped, in_range
from jaxsample._src.backend.meshes import tree_varying_like, varying_like
from jaxsample._src.backend.vmap_rules import in_any_lane, lane_aware
from jaxsample._src.checks.faults import BAD_INDEX
from jaxsample._src.markov.matrix_inputs import StateAction
from jaxsample._src.markov.sparse_rows import SparseAliasPool
from jaxsample._src.numerics.philox import Purpose, Seed, Words, random_words

_BAD, _NEVER, _NOT_YET = np.arange(2**32 - 3, 2**32, dtype=np.uint32)  # as times of arrival


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TransitionTable:
    rows: AliasPool | SparseAliasPool
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def advance(self, origin: StateAction, words: Words) -> Array:
        row, inside = origin.row(self.shape[:-1])
        return jnp.where(inside, self.rows.draw(words, (row,)), BAD_INDEX)


def simulate_paths(table: TransitionTable, seed: Seed, start: StateAction, steps: Array) -> Array:
    """`[steps, *start.states.shape]` states. Actions, if there are any, have that shape."""
    return lane_aware(_simulate_paths)(lax.stop_gradient(table), seed, start, steps)


def _simulate_paths(
    lanes: int, table: TransitionTable, seed: Seed, start: StateAction, steps: Array
) -> Array:
    inputs = table, seed, start, steps, counters(start.states.shape)
    if not _are_few(start.states, lanes):
        return _in_lockstep(*inputs)
    return platforms.FEW_CHAINS.run(
        *inputs, one_at_a_time=_one_chain_at_a_time, in_lockstep=_in_lockstep
    )


def _are_few(states: Array, lanes: int) -> bool:
    return 0 < planned_size(states.shape) * lanes < tuning.MIN_LOCKSTEP_CHAINS


def find_hitting_times(
    table: TransitionTable, is_sink: Array, seed: Seed, states: Array, targets: Array, limit: Array
) -> Array:
    """The first step at which `walk`'s path is among the targets, or `limit + 1`."""
    search = lane_aware(_find_hitting_times)
    return search(lax.stop_gradient(table), is_sink, seed, states, targets, limit)


def _find_hitting_times(
    lanes: int,
    table: TransitionTable,
    is_sink: Array,
    seed: Seed,
    states: Array,
    targets: Array,
    limit: Array,
) -> Array:
    # A few chains are walked a stretch at a time, or the loop itself would take longest.
    stretch = tuning.STEPS_PER_ARRIVAL_TEST if _are_few(states, lanes) else 1

    def arrival(path: Array, steps: Array) -> Array:
        """A bad state or a sink ends a chain too."""
        if targets.dtype == bool:
            has_arrived = gather_clipped(targets, path)
        else:
            has_arrived = (path[..., None] == targets.ravel()).any(axis=-1)
        times = jnp.where(has_arrived, jnp.expand_dims(steps, range(1, path.ndim)), _NOT_YET)
        times = jnp.where(in_range(path, table.shape[0]), times, _NOT_YET)
        first = times[0] if len(times) == 1 else times.min(axis=0)
        last = jnp.where(gather_clipped(is_sink, path[-1]), _NEVER, _NOT_YET)
        return jnp.minimum(first, jnp.where(in_range(path[-1], table.shape[0]), last, _BAD))

    def is_running(state: tuple[Array, Array, Array]) -> Array:
        done, _, times = state
        return in_any_lane((done < limit.astype(np.uint32)) & (times == _NOT_YET).any())

    def go_on(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        done, states, times = state
        steps = done + counters((stretch,))
        path = _simulate_paths(lanes, table, seed, StateAction(states, None), steps)
        return done + stretch, path[-1], jnp.minimum(times, arrival(path, steps + 1))

    start = jnp.uint32(0), states, arrival(states[None], jnp.zeros(1, np.uint32))
    start = tree_varying_like(start, table, seed, targets, limit)
    _, _, times = lax.while_loop(is_running, go_on, start)
    capped = jnp.minimum(times, limit.astype(np.uint32) + 1).astype(np.int32)
    return jnp.where(times == _BAD, BAD_INDEX, capped)


def _in_lockstep(
    table: TransitionTable,
    seed: Seed,
    start: StateAction,
    steps: Array,
    numbers: Array,
    delays: Any = 0,
) -> Array:
    def advance(origin: StateAction, step: Array) -> Array:
        return materialize(
            table.advance(origin, random_words(seed, Purpose.ALIAS_POOL, numbers, step + delays))
        )

    return _scan(advance, start, steps, table, seed)


def _one_chain_at_a_time(
    table: TransitionTable, seed: Seed, start: StateAction, steps: Array, numbers: Array
) -> Array:
    is_long = planned_size(steps.shape) >= tuning.MIN_SPLIT_PATH_LENGTH
    one: Any = jax.custom_batching.sequential_vmap(_in_pieces if is_long else _step_by_step)
    for _ in numbers.shape:
        one = jax.vmap(one, (None, None, StateAction(0, 1), None, 0), out_axes=1)
    return one(table, seed, start, steps, numbers)


def _step_by_step(
    table: TransitionTable, seed: Seed, start: StateAction, steps: Array, number: Array
) -> Array:
    """One chain, in a scalar loop whose random words are made ahead of it."""
    words = jax.tree.map(materialize, random_words(seed, Purpose.ALIAS_POOL, number, steps))
    return _scan(table.advance, start, words, table, seed)


def _in_pieces(
    table: TransitionTable, seed: Seed, start: StateAction, steps: Array, number: Array
) -> Array:
    """One chain, cut into pieces that are walked side by side.

    Paths that share their random words stay together once they meet. So if the chain forgets its
    past quickly, a short run-up from any state finds where a piece starts. The result is used only
    if each piece does start where the one before it ends.
    """
    pieces = counters(
        (
            math.ceil(len(steps) / tuning.PATH_PIECE_LENGTH / tuning.VECTOR_MULTIPLE)
            * tuning.VECTOR_MULTIPLE,
        )
    )  # whole vectors of them

    def run(states: Array, firsts: Array, length: int) -> Array:
        offsets = counters((length,))
        actions = jax.tree.map(
            lambda x: gather_clipped(x, offsets[:, None] + firsts), start.actions
        )
        return _in_lockstep(table, seed, StateAction(states, actions), offsets, number, firsts)

    def step_by_step() -> Array:
        return _step_by_step(table, seed, start, steps, number)

    # Two run-ups from different states show, at little cost, whether this can work.
    assorted = (pieces % table.shape[0]).astype(np.int32)
    far_apart = jnp.stack(jnp.broadcast_arrays(start.states, assorted))
    starts, others = run(
        far_apart, pieces * tuning.PATH_PIECE_LENGTH - tuning.BURN_IN_STEPS, tuning.BURN_IN_STEPS
    )[-1]
    have_met = (starts == others)[1:].all()
    starts = starts.at[0].set(start.states)

    def side_by_side() -> tuple[Array, Array]:
        path = run(starts, pieces * tuning.PATH_PIECE_LENGTH, tuning.PATH_PIECE_LENGTH)
        return path.T.ravel()[: len(steps)], (path[-1, :-1] == starts[1:]).all()

    def nothing() -> tuple[Array, Array]:
        return varying_like(jnp.zeros(len(steps), np.int32), starts), have_met

    path, is_joined = lax.cond(have_met, side_by_side, nothing)
    return lax.cond(is_joined, lambda: path, step_by_step)


def _scan(
    advance: Callable[[StateAction, Any], Array], start: StateAction, noise: Any, *sources: Any
) -> Array:
    def body(states: Array, inputs: tuple[Any, Any]) -> tuple[Array, Array]:
        successors = advance(StateAction(states, inputs[0]), inputs[1])
        return successors, successors

    return lax.scan(body, varying_like(start.states, start, *sources), (start.actions, noise))[1]
