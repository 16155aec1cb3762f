"""`MarkovChain`, which prepares a transition matrix once so that each step costs O(1).

Each row of the matrix becomes an alias pool: see `algorithms.alias_pool` for dense rows, and
`sparse_rows` for sparse ones. The loops that take many steps are in `paths`.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.algorithms.alias_pool import MAX_POOL_ITEMS, AliasPool, build_pool
from jaxsample._src.algorithms.tree_descent import build_tree
from jaxsample._src.backend import tuning
from jaxsample._src.backend.buffers import materialize
from jaxsample._src.backend.compilation import compiled
from jaxsample._src.backend.indexing import (
    MAX_ITEMS,
    counters,
    gather_clipped,
    in_range,
    only_where,
)
from jaxsample._src.backend.jax_export import exportable, planned_size
from jaxsample._src.checks.enforce import Check, Locate, enforce, suggest_where_unless_given
from jaxsample._src.checks.faults import Fault, Report, fault_where, report_worst
from jaxsample._src.inputs.arguments import read_count
from jaxsample._src.inputs.arrays import locate_index, read_array, read_indices, read_where
from jaxsample._src.markov.matrix_inputs import (
    StateAction,
    locate_state_action,
    read_empty_rows,
    read_matrix,
    read_state_action,
    require_matrix_shape,
    require_square,
)
from jaxsample._src.markov.paths import TransitionTable, find_hitting_times, simulate_paths
from jaxsample._src.markov.sparse_rows import (
    Edges,
    SparseAliasPool,
    build_sparse_pool,
    find_sinks,
    locate_sparse_fault,
    read_edges,
    sparse_log_probs,
)
from jaxsample._src.numerics.philox import Purpose, random_words, seed_of
from jaxsample._src.numerics.rescaled_weights import Weights, is_valid_total
from jaxsample._src.types import ArrayInput


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MarkovChain:
    """A transition matrix, prepared so that a step costs O(1) for each chain. A frozen pytree.

    The matrix is `[N, M]`, or `[N, A, M]` if steps depend on an action. Rows need no normalising.
    A row with no weight is an error, unless `empty_rows="stay"` makes a chain stay in that state.
    With `check=False`, a chain that meets a bad row, state or action goes to `iinfo(int32).max`
    and stays there.

    Attributes:
        shape: The shape of the matrix.

    Examples:
        >>> chain = js.MarkovChain.from_matrix([[0, 1, 0], [0, 0, 1], [1, 0, 0]])
        >>> chain.simulate(jax.random.key(0), 0, num_steps=4)
        Array([1, 2, 0, 1], dtype=int32)
    """

    _rows: AliasPool | SparseAliasPool
    _log_probs: Array | None  # [rows, M] for a dense matrix, and None for a sparse one
    _is_sink: Array  # [rows], True where a row leads only to its own state
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_matrix(
        cls, matrix: ArrayInput, *, empty_rows: str = "raise", check: Check = True
    ) -> "MarkovChain":
        """Prepare a dense matrix of weights, in O(matrix) time and 16 bytes for each entry."""
        return cls._from_dense("from_matrix", empty_rows, check, matrix=matrix)

    @classmethod
    def from_logits(
        cls, logits: ArrayInput, *, empty_rows: str = "raise", check: Check = True
    ) -> "MarkovChain":
        """Like `from_matrix`, for unnormalised log-probabilities. `-inf` rules out a step."""
        return cls._from_dense("from_logits", empty_rows, check, logits=logits)

    @classmethod
    def _from_dense(
        cls,
        name: str,
        empty_rows: str,
        check: Check,
        matrix: ArrayInput | None = None,
        logits: ArrayInput | None = None,
    ) -> "MarkovChain":
        empty_rows_stay = empty_rows == "stay"
        weights = read_matrix(
            matrix,
            logits,
            keeps_tiny=True,
            max_items=MAX_POOL_ITEMS,
            keeps_empty_rows=empty_rows_stay,
        )
        outcome = _build_dense(weights, read_empty_rows(empty_rows, weights.values.shape))
        return enforce(
            f"MarkovChain.{name}", outcome, check, _with_empty_row_advice(weights.locate)
        )

    @classmethod
    def from_sparse(
        cls, matrix: Any, *, empty_rows: str = "raise", check: Check = True
    ) -> "MarkovChain":
        """Prepare a SciPy sparse matrix, or a JAX `BCOO` or `BCSR`, of up to 2**29 entries.

        The chain takes 16 bytes for each stored entry and 9 for each row. Repeated entries add up.
        """
        if not any(hasattr(matrix, name) for name in ("tocoo", "to_bcoo", "n_sparse")):
            raise TypeError(f"expected a SciPy sparse matrix, BCOO or BCSR, got {type(matrix)}")
        shape = tuple(map(int, matrix.shape))
        require_matrix_shape(shape)
        edges = read_edges(matrix, read_empty_rows(empty_rows, shape))
        locate = _with_empty_row_advice(functools.partial(locate_sparse_fault, edges, shape[:-1]))
        return enforce("MarkovChain.from_sparse", _build_sparse(edges, shape), check, locate)

    def step(
        self,
        key: Array,
        states: ArrayInput,
        actions: ArrayInput | None = None,
        *,
        where: ArrayInput | None = None,
        check: Check = True,
    ) -> Array:
        """Draw each state's successor. `actions` and `where` broadcast against `states`.

        Where `where` is False, a chain keeps its state, which is not checked.
        """
        origin = read_state_action(self.shape[:-1], states, actions)
        mask = read_where(where, origin.shape)
        locate = functools.partial(locate_state_action, self.shape[:-1], states, actions, mask)
        outcome = _step(key, self, origin, mask)
        return enforce(
            "MarkovChain.step", outcome, check, locate, suggest_where_unless_given(where)
        )

    def log_prob(
        self, states: ArrayInput, successors: ArrayInput, actions: ArrayInput | None = None
    ) -> Array:
        """Return the log-probability of each step, differentiable in the matrix or the logits.

        The arguments broadcast. An impossible step gives `-inf`, and an index out of range NaN.
        """
        origin = read_state_action(self.shape[:-1], states, actions)
        return _log_prob(self, origin, read_indices(successors, "successors"))

    def simulate(
        self,
        key: Array,
        states: ArrayInput,
        num_steps: int,
        actions: ArrayInput | None = None,
        *,
        check: Check = True,
    ) -> Array:
        """Run a chain from each of `states`, and return `[num_steps, *states.shape]`.

        The result leaves out the starting states. `actions` broadcast to its shape. For actions
        that depend on the state, call `step` in `lax.scan`.
        """
        require_square("simulate", self.shape)
        origin = read_state_action(self.shape[:-1], states, actions)
        where = None
        locate = functools.partial(locate_state_action, self.shape[:-1], states, actions, where)
        outcome = _simulate(key, self, origin, read_count(num_steps, "num_steps"))
        return enforce("MarkovChain.simulate", outcome, check, locate)

    def hitting_times(
        self,
        key: Array,
        states: ArrayInput,
        targets: ArrayInput | set[int] | frozenset[int],
        max_steps: int,
        *,
        check: Check = True,
    ) -> Array:
        """Count the steps that a chain from each of `states` takes to first reach a target.

        The paths are those of `simulate` with the same key, but are not kept, and the run stops
        when every chain has arrived, or is in a state that it cannot leave.

        Args:
            key: A PRNG key, typed or raw.
            states: Where the chains start. One that starts in a target gives 0.
            targets: One state, a vector of them, or a boolean for each state.
            max_steps: A chain that has not arrived by then gives `max_steps + 1`.
            check: Raise on a state or target out of range.

        Examples:
            >>> chain = js.MarkovChain.from_matrix([[0, 1, 0], [0, 0, 1], [0, 0, 1]])
            >>> chain.hitting_times(jax.random.key(0), [0, 1, 2], targets=1, max_steps=9)
            Array([ 1,  0, 10], dtype=int32)
        """
        if len(self.shape) == 3:
            raise TypeError("hitting_times needs a chain without actions")
        require_square("hitting_times", self.shape)
        listed = sorted(targets) if isinstance(targets, set | frozenset) else targets
        size, targets_read = self.shape[0], read_array(listed)
        if targets_read.ndim > 1 or (targets_read.dtype == bool and targets_read.shape != (size,)):
            raise ValueError(
                f"targets must be a state, a vector of states or {size} booleans, "
                f"got {targets_read.dtype}{list(targets_read.shape)}"
            )
        if targets_read.dtype != bool:
            targets_read = read_indices(targets_read, "targets")
        # The result for a chain that does not arrive, `max_steps + 1`, must stay below `BAD_INDEX`.
        limit = np.int32(read_count(max_steps, "max_steps", 0, MAX_ITEMS - 2))

        def locate(fault: Fault) -> str:
            return locate_index(states if fault == Fault.STATE_RANGE else listed, size)

        outcome = _hitting_times(key, self, read_indices(states, "states"), targets_read, limit)
        return enforce("MarkovChain.hitting_times", outcome, check, locate)


def _require_unbatched(chain: MarkovChain) -> None:
    if chain._is_sink.ndim > 1:
        raise ValueError("this is a batch of chains, as jax.vmap makes: use it under jax.vmap")


def _with_empty_row_advice(locate: Locate) -> Locate:
    """Wrap `locate`, so that the error for an empty row also suggests `empty_rows="stay"`."""
    advice = '. To keep a chain in such a state, pass empty_rows="stay"'
    empty = Fault.ZERO_WEIGHTS, Fault.MASKED_LOGITS
    return lambda fault: locate(fault) + (advice if fault in empty else "")


@compiled("empty_rows_stay")
def _build_dense(weights: Weights, empty_rows_stay: bool) -> tuple[MarkovChain, Report]:
    shape = weights.values.shape
    state, successor = (lax.broadcasted_iota(np.int32, shape, axis) for axis in (0, len(shape) - 1))
    if empty_rows_stay:  # replace each empty row with one that leads only to its own state
        is_empty = (build_tree(weights).total == 0)[..., None]
        certain, never = jnp.array((0, -np.inf) if weights.is_log else (1, 0), weights.values.dtype)
        values = jnp.where(is_empty, jnp.where(state == successor, certain, never), weights.values)
        weights = dataclasses.replace(weights, values=values)
    rows = jax.tree.map(lambda part: part.reshape(-1, shape[-1]), weights)
    tree = build_tree(rows)
    log_probs = tree.log_probs(rows)
    is_exit = (log_probs != -np.inf) & (state != successor).reshape(log_probs.shape)
    is_sink = (is_exit.astype(np.float32).max(axis=-1) == 0) & is_valid_total(tree.total)
    chain = MarkovChain(build_pool(tree), log_probs, is_sink, shape)
    return chain, report_worst(tree.faults().reshape(shape[:-1]))


@compiled("shape")
def _build_sparse(edges: Edges, shape: tuple[int, ...]) -> tuple[MarkovChain, Report]:
    alias_pool, report = build_sparse_pool(edges, shape[:-1])
    is_sink = find_sinks(alias_pool, edges, shape)
    return MarkovChain(alias_pool, _log_probs=None, _is_sink=is_sink, shape=shape), report


@compiled()
def _step(
    key: Array, chain: MarkovChain, origin: StateAction, where: Array | None
) -> tuple[Array, Report]:
    _require_unbatched(chain)
    words = random_words(seed_of(key), Purpose.ALIAS_POOL, counters(origin.shape))
    drawn = TransitionTable(chain._rows, chain.shape).advance(origin, words)
    successors = only_where(where, drawn, origin.states)
    return materialize(successors), report_worst(*origin.faults(chain.shape[:-1], where))


@compiled()
def _log_prob(chain: MarkovChain, origin: StateAction, successors: Array) -> Array:
    _require_unbatched(chain)
    rows, is_in_range = origin.row(chain.shape[:-1])
    rows, successors = jnp.broadcast_arrays(rows, successors)
    if isinstance(chain._rows, SparseAliasPool):
        found = sparse_log_probs(chain._rows, rows, successors)
    else:
        assert chain._log_probs is not None
        found = gather_clipped(chain._log_probs, rows, successors)
    return jnp.where(is_in_range & in_range(successors, chain.shape[-1]), found, np.nan)


@compiled()
def _hitting_times(
    key: Array, chain: MarkovChain, states: Array, targets: Array, max_steps: Array
) -> tuple[Array, Report]:
    _require_unbatched(chain)
    size, faults = chain.shape[0], StateAction(states, actions=None).faults(chain.shape)
    if targets.dtype != bool:
        faults.append(fault_where(~in_range(targets, size), Fault.INDEX_RANGE))
        if planned_size(targets.shape) > tuning.MAX_COMPARED_TARGETS:
            # Many targets become one boolean for each state, so that a test is a single look-up.
            marks = jnp.zeros(size, bool).at[targets]
            targets = marks.set(True, mode="drop", wrap_negative_indices=False)
    table = TransitionTable(chain._rows, chain.shape)
    times = find_hitting_times(table, chain._is_sink, seed_of(key), states, targets, max_steps)
    return times, report_worst(*faults)


@compiled("num_steps", batch_last=True)
def _simulate(
    key: Array, chain: MarkovChain, origin: StateAction, num_steps: int
) -> tuple[Array, Report]:
    _require_unbatched(chain)
    states, actions = origin
    if actions is not None:
        actions = jnp.broadcast_to(actions, (num_steps, *states.shape))
    seed, steps = seed_of(key), counters((num_steps,))
    path = simulate_paths(
        TransitionTable(chain._rows, chain.shape), seed, StateAction(states, actions), steps
    )
    return path, report_worst(*origin.faults(chain.shape[:-1]))
