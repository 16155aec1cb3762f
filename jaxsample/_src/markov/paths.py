"""Paths and hitting times of a prepared Markov chain.

A step is one draw from the alias pool of the current state's row. There are two schedules, or ways
to order the steps. Many chains advance in lockstep, as one vector. On a CPU, a few chains run one
at a time in a scalar loop.

Each step is as exact as the alias pool. Its random words depend only on the seed, the chain's
number and the step's number, so both schedules give the same path.

A step costs O(1) for each chain. Hitting times keep only the latest stretch of each path.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.algorithms.alias_pool import AliasPool
from jaxsample._src.backend import device_schedules, tuning
from jaxsample._src.backend.buffers import materialize
from jaxsample._src.backend.indexing import counters, gather_clipped, in_range
from jaxsample._src.backend.jax_export import planned_size
from jaxsample._src.backend.meshes import tree_varying_like, varying_like
from jaxsample._src.backend.vmap_rules import in_any_lane, lane_aware
from jaxsample._src.checks.faults import BAD_INDEX
from jaxsample._src.markov.matrix_inputs import StateAction
from jaxsample._src.markov.sparse_rows import SparseAliasPool
from jaxsample._src.numerics.philox import Purpose, Seed, Words, random_words

T = TypeVar("T")

# These stand in for the hitting time of a chain that is in a bad state, is stuck in a sink, or is
# still running. They lie above every real time and in this order, so a minimum prefers a real time
# to any of them, and a chain that has ended to one that is running.
_BAD, _NEVER, _NOT_YET = np.arange(2**32 - 3, 2**32, dtype=np.uint32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TransitionTable:
    """The alias pools of the flattened rows of a matrix, and the shape of that matrix."""

    rows: AliasPool | SparseAliasPool
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def advance(self, origin: StateAction, words: Words) -> Array:
        """Return the successors that `words` select, or `BAD_INDEX` for an index out of range."""
        row, is_in_range = origin.row(self.shape[:-1])
        return jnp.where(is_in_range, self.rows.draw(words, (row,)), BAD_INDEX)


def simulate_paths(table: TransitionTable, seed: Seed, start: StateAction, steps: Array) -> Array:
    """Return the states after each step, with shape `[len(steps), *start.states.shape]`.

    `steps` holds the step numbers 0, 1, 2 and so on. `start.actions` is None, or holds an action
    for every step of every chain, in the shape of the result.
    """
    return lane_aware(_simulate_paths)(lax.stop_gradient(table), seed, start, steps)


def _simulate_paths(
    lanes: int, table: TransitionTable, seed: Seed, start: StateAction, steps: Array
) -> Array:
    """Choose a schedule and run it. `lanes` is the number of `vmap` lanes that share `table`."""
    inputs = table, seed, start, steps, counters(start.states.shape)
    if not _are_few_chains(start.states, lanes):
        return _in_lockstep(*inputs)
    return device_schedules.FEW_CHAINS.run(
        *inputs, one_at_a_time=_one_chain_at_a_time, in_lockstep=_in_lockstep
    )


def _are_few_chains(states: Array, lanes: int) -> bool:
    return 0 < planned_size(states.shape) * lanes < tuning.MIN_LOCKSTEP_CHAINS


def find_hitting_times(
    table: TransitionTable,
    is_sink: Array,
    seed: Seed,
    states: Array,
    targets: Array,
    max_steps: Array,
) -> Array:
    """Return the step at which each path of `simulate_paths` first reaches a target.

    `targets` holds states, or a boolean for each state. `is_sink` marks the states that a chain
    cannot leave. A chain that does not arrive in time gives `max_steps + 1`, and one that first
    meets a bad state gives `BAD_INDEX`.
    """
    search = lane_aware(_find_hitting_times)
    return search(lax.stop_gradient(table), is_sink, seed, states, targets, max_steps)


def _find_hitting_times(
    lanes: int,
    table: TransitionTable,
    is_sink: Array,
    seed: Seed,
    states: Array,
    targets: Array,
    max_steps: Array,
) -> Array:
    # With few chains, testing for arrival after every step would take longer than the steps.
    steps_per_test = tuning.STEPS_PER_ARRIVAL_TEST if _are_few_chains(states, lanes) else 1

    def hitting_times_in(path: Array, steps: Array) -> Array:
        """Return the first of `steps` at which each chain is in a target, or a stand-in time."""
        if targets.dtype == bool:
            has_arrived = gather_clipped(targets, path)
        else:
            has_arrived = (path[..., None] == targets.ravel()).any(axis=-1)
        times = jnp.where(has_arrived, jnp.expand_dims(steps, range(1, path.ndim)), _NOT_YET)
        times = jnp.where(in_range(path, table.shape[0]), times, _NOT_YET)
        earliest = times[0] if len(times) == 1 else times.min(axis=0)
        # A chain never leaves a sink or a bad state, so only its last state needs these tests.
        status = jnp.where(gather_clipped(is_sink, path[-1]), _NEVER, _NOT_YET)
        return jnp.minimum(earliest, jnp.where(in_range(path[-1], table.shape[0]), status, _BAD))

    def is_running(carry: tuple[Array, Array, Array]) -> Array:
        steps_done, _, times = carry
        return in_any_lane((steps_done < max_steps.astype(np.uint32)) & (times == _NOT_YET).any())

    def simulate_stretch(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        steps_done, states, times = carry
        steps = steps_done + counters((steps_per_test,))
        path = _simulate_paths(lanes, table, seed, StateAction(states, actions=None), steps)
        return (
            steps_done + steps_per_test,
            path[-1],
            jnp.minimum(times, hitting_times_in(path, steps + 1)),
        )

    start = jnp.uint32(0), states, hitting_times_in(states[None], jnp.zeros(1, np.uint32))
    start = tree_varying_like(start, table, seed, targets, max_steps)
    _, _, times = lax.while_loop(is_running, simulate_stretch, start)
    capped = jnp.minimum(times, max_steps.astype(np.uint32) + 1).astype(np.int32)
    return jnp.where(times == _BAD, BAD_INDEX, capped)


def _in_lockstep(
    table: TransitionTable, seed: Seed, start: StateAction, steps: Array, chain_numbers: Array
) -> Array:
    """Simulate all chains together, with one vectorised draw for each step."""

    def advance(origin: StateAction, step: Array) -> Array:
        words = random_words(seed, Purpose.ALIAS_POOL, chain_numbers, step)
        return materialize(table.advance(origin, words))

    return _scan_steps(advance, start, steps, table, seed)


def _one_chain_at_a_time(
    table: TransitionTable, seed: Seed, start: StateAction, steps: Array, chain_numbers: Array
) -> Array:
    is_long = planned_size(steps.shape) > tuning.MAX_UNBROKEN_PATH_LENGTH
    simulate: Callable[..., Array] = _in_stretches if is_long else _step_by_step
    # With `sequential_vmap`, each `vmap` below becomes a loop over the chains. It maps axis 0 of
    # the states and axis 1 of the actions, whose axis 0 is the step.
    simulate = jax.custom_batching.sequential_vmap(simulate)
    for _ in chain_numbers.shape:
        simulate = jax.vmap(simulate, in_axes=(None, None, StateAction(0, 1), None, 0), out_axes=1)
    return simulate(table, seed, start, steps, chain_numbers)


def _step_by_step(
    table: TransitionTable, seed: Seed, start: StateAction, steps: Array, chain_number: Array
) -> Array:
    """Simulate one chain in a scalar loop, with all its random words computed beforehand."""
    words = jax.tree.map(materialize, random_words(seed, Purpose.ALIAS_POOL, chain_number, steps))
    return _scan_steps(table.advance, start, words, table, seed)


def _in_stretches(
    table: TransitionTable, seed: Seed, start: StateAction, steps: Array, chain_number: Array
) -> Array:
    """Like `_step_by_step`, but hold the random words of only one stretch of steps at a time."""
    length = tuning.PATH_STRETCH_LENGTH

    def simulate_stretch(state: Array, first: Array) -> tuple[Array, Array]:
        numbers = first + counters((length,))  # any that lie past the end are cut off below
        actions = jax.tree.map(lambda x: gather_clipped(x, numbers - steps[0]), start.actions)
        origin = StateAction(state, actions)
        path = _step_by_step(table, seed, origin, numbers, chain_number)
        return path[-1], path

    state = varying_like(start.states, start, table, seed)
    firsts = steps[::length]
    return lax.scan(simulate_stretch, state, firsts)[1].ravel()[: len(steps)]


def _scan_steps(
    advance: Callable[[StateAction, T], Array], start: StateAction, per_step: T, *captured: Any
) -> Array:
    """Call `advance` for each slice of `per_step` in turn, and return the states that it gives.

    `captured` lists the pytrees that `advance` closes over. Under `shard_map`, the loop's state
    must be marked as varying over the same mesh axes as they do.
    """

    def body(states: Array, inputs: tuple[Array | None, T]) -> tuple[Array, Array]:
        actions, step_input = inputs
        successors = advance(StateAction(states, actions), step_input)
        return successors, successors

    states = varying_like(start.states, start, *captured)
    return lax.scan(body, states, (start.actions, per_step))[1]
