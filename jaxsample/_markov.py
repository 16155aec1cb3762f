"""A Markov chain prepared for O(1) steps."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample import _bits, _sparse, _tree, _urn
from jaxsample._bits import Purpose
from jaxsample._checks import Check, Locate, enforce, unless_given
from jaxsample._export import exportable, planned_size
from jaxsample._faults import Fault, Report, flag, worst
from jaxsample._inputs import (
    MAX_ITEMS,
    in_range,
    locate_index,
    only_where,
    pick,
    read_array,
    read_count,
    read_indices,
    read_where,
)
from jaxsample._mesh import compiled
from jaxsample._schedule import settle
from jaxsample._transition import (
    Origin,
    locate_origin,
    read_matrix,
    read_origin,
    require_matrix_shape,
)
from jaxsample._walks import Table, first_arrivals, walk
from jaxsample._weights import Weights, is_sound

_MOST_TARGETS_COMPARED = 8  # more are looked up in a table of all the states


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MarkovChain:
    """A transition matrix, prepared so that a step costs O(1) a chain. A frozen pytree.

    The matrix is `[N, M]`, or `[N, A, M]` if steps depend on an action. Rows need no
    normalising. One with no weight is an error, or with `empty_rows="stay"` keeps its state.
    With `check=False`, a bad row, state or action leads to `iinfo(int32).max`, and stays there.

    Attributes:
        shape: The shape of the matrix.

    Examples:
        >>> chain = js.MarkovChain.from_matrix([[0, 1, 0], [0, 0, 1], [1, 0, 0]])
        >>> chain.simulate(jax.random.key(0), 0, num_steps=4)
        Array([1, 2, 0, 1], dtype=int32)
    """

    _rows: _urn.Urn | _sparse.SparseUrn
    _log_probs: Array | None  # of each entry of a dense matrix
    _is_sink: Array  # for each row: whether it leads only to its own state
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_matrix(
        cls, matrix: Any, *, empty_rows: str = "raise", check: Check = True
    ) -> "MarkovChain":
        """Prepare a dense matrix of weights, in O(matrix) time and 16 bytes an entry."""
        return cls._from_dense("from_matrix", matrix, None, empty_rows, check)

    @classmethod
    def from_logits(
        cls, logits: Any, *, empty_rows: str = "raise", check: Check = True
    ) -> "MarkovChain":
        """As `from_matrix`, from unnormalised log-probabilities. `-inf` rules out a step."""
        return cls._from_dense("from_logits", None, logits, empty_rows, check)

    @classmethod
    def _from_dense(
        cls, name: str, matrix: Any, logits: Any, empty_rows: str, check: Check
    ) -> "MarkovChain":
        stays = empty_rows == "stay"
        weights = read_matrix(matrix, logits, deep=True, most=_urn.MAX_SIZE, keeps_empty_rows=stays)
        outcome = _build_dense(weights, empty_rows_stay(empty_rows, weights.values.shape))
        return enforce(f"MarkovChain.{name}", outcome, check, _locator(weights.locate))

    @classmethod
    def from_sparse(
        cls, matrix: Any, *, empty_rows: str = "raise", check: Check = True
    ) -> "MarkovChain":
        """Prepare a SciPy sparse matrix, or a JAX `BCOO` or `BCSR`, of up to 2**29 entries.

        It takes 16 bytes a stored entry and 9 a row. Repeated entries add up.
        """
        if not any(hasattr(matrix, name) for name in ("tocoo", "to_bcoo", "n_sparse")):
            raise TypeError(f"expected a SciPy sparse matrix, BCOO or BCSR, got {type(matrix)}")
        shape = tuple(map(int, matrix.shape))
        require_matrix_shape(shape)
        edges = _sparse.read_edges(matrix, empty_rows_stay(empty_rows, shape))
        locate = _locator(functools.partial(_sparse.locate, edges, shape[:-1]))
        return enforce("MarkovChain.from_sparse", _build_sparse(edges, shape), check, locate)

    def step(
        self,
        key: Array,
        states: Any,
        actions: Any = None,
        *,
        where: Any = None,
        check: Check = True,
    ) -> Array:
        """Draw each state's successor. `actions` and `where` broadcast against `states`.

        Where `where` is False, a chain keeps its state, which is not checked.
        """
        origin = read_origin(self.shape[:-1], states, actions)
        mask = read_where(where, origin.shape)
        locate = functools.partial(locate_origin, self.shape[:-1], states, actions, mask)
        outcome = _step(key, self, origin, mask)
        return enforce("MarkovChain.step", outcome, check, locate, unless_given(where))

    def log_prob(self, states: Any, successors: Any, actions: Any = None) -> Array:
        """The log-probability of each step, differentiable in the matrix or the logits.

        The arguments broadcast. An impossible step gives `-inf`, and an index out of range NaN.
        """
        origin = read_origin(self.shape[:-1], states, actions)
        return _log_prob(self, origin, read_indices(successors, "successors"))

    def simulate(
        self, key: Array, states: Any, num_steps: int, actions: Any = None, *, check: Check = True
    ) -> Array:
        """Run a chain from each of `states`, and return `[num_steps, *states.shape]`.

        The start is left out. `actions` broadcast to the shape of the result. For actions that
        depend on the state, call `step` in `lax.scan`.
        """
        _require_square("simulate", self.shape)
        origin = read_origin(self.shape[:-1], states, actions)
        locate = functools.partial(locate_origin, self.shape[:-1], states, actions, None)
        outcome = _simulate(key, self, origin, read_count(num_steps, "num_steps"))
        return enforce("MarkovChain.simulate", outcome, check, locate)

    def hitting_times(
        self, key: Array, states: Any, targets: Any, max_steps: int, *, check: Check = True
    ) -> Array:
        """The number of steps after which a chain from each of `states` first is in a target.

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
        _require_square("hitting_times", self.shape)
        targets = sorted(targets) if isinstance(targets, set | frozenset) else targets
        size, wanted = self.shape[0], read_array(targets)
        if wanted.ndim > 1 or (wanted.dtype == bool and wanted.shape != (size,)):
            raise ValueError(
                f"targets must be a state, a vector of states or {size} booleans, "
                f"got {wanted.dtype}{list(wanted.shape)}"
            )
        wanted = wanted if wanted.dtype == bool else read_indices(wanted, "targets")
        limit = np.int32(read_count(max_steps, "max_steps", 0, MAX_ITEMS - 2))

        def locate(fault: Fault) -> str:
            return locate_index(states if fault == Fault.STATE_RANGE else targets, size)

        outcome = _hitting_times(key, self, read_indices(states, "states"), wanted, limit)
        return enforce("MarkovChain.hitting_times", outcome, check, locate)


def _require_one(chain: MarkovChain) -> None:
    if chain._is_sink.ndim > 1:
        raise ValueError("this is a batch of chains, as jax.vmap makes: use it under jax.vmap")


def _require_square(purpose: str, shape: tuple[int, ...]) -> None:
    if shape[0] != shape[-1]:
        raise ValueError(f"{purpose} needs as many successors as states, got {shape}")


def empty_rows_stay(empty_rows: str, shape: tuple[int, ...]) -> bool:
    if empty_rows not in ("raise", "stay"):
        raise ValueError(f'empty_rows must be "raise" or "stay", got {empty_rows!r}')
    if empty_rows == "stay":
        _require_square('empty_rows="stay"', shape)
    return empty_rows == "stay"


def _locator(locate: Locate) -> Locate:
    advice = '. To keep a chain in such a state, pass empty_rows="stay"'
    empty = Fault.ZERO_WEIGHTS, Fault.MASKED_LOGITS
    return lambda fault: locate(fault) + (advice if fault in empty else "")


@compiled("stays")
def _build_dense(weights: Weights, stays: bool) -> tuple[MarkovChain, Report]:
    shape = weights.values.shape
    state, successor = (lax.broadcasted_iota(np.int32, shape, axis) for axis in (0, len(shape) - 1))
    if stays:
        is_empty = (_tree.build(weights).total == 0)[..., None]
        certain, never = jnp.array((0, -np.inf) if weights.is_log else (1, 0), weights.values.dtype)
        values = jnp.where(is_empty, jnp.where(state == successor, certain, never), weights.values)
        weights = dataclasses.replace(weights, values=values)
    rows = jax.tree.map(lambda part: part.reshape(-1, shape[-1]), weights)
    tree = _tree.build(rows)
    log_probs = tree.log_probs(rows)
    exits = (log_probs != -np.inf) & (state != successor).reshape(log_probs.shape)
    is_sink = (exits.astype(np.float32).max(axis=-1) == 0) & is_sound(tree.total)
    chain = MarkovChain(_urn.build(tree), log_probs, is_sink, shape)
    return chain, worst(tree.faults().reshape(shape[:-1]))


@compiled("shape")
def _build_sparse(edges: _sparse.Edges, shape: tuple[int, ...]) -> tuple[MarkovChain, Report]:
    urn, report = _sparse.build(edges, shape[:-1])
    return MarkovChain(urn, None, _sparse.find_sinks(urn, edges, shape), shape), report


@compiled()
def _step(
    key: Array, chain: MarkovChain, origin: Origin, where: Array | None
) -> tuple[Array, Report]:
    _require_one(chain)
    words = _bits.words(_bits.seed_of(key), Purpose.URN, _bits.counters(origin.shape))
    drawn = Table(chain._rows, chain.shape).advance(origin, words)
    successors = only_where(where, drawn, origin.states)
    return settle(successors), worst(*origin.faults(chain.shape[:-1], where))


@compiled()
def _log_prob(chain: MarkovChain, origin: Origin, successors: Array) -> Array:
    _require_one(chain)
    rows, inside = origin.row(chain.shape[:-1])
    rows, successors = jnp.broadcast_arrays(rows, successors)
    if isinstance(chain._rows, _sparse.SparseUrn):
        found = _sparse.log_probs(chain._rows, rows, successors)
    else:
        assert chain._log_probs is not None
        found = pick(chain._log_probs, rows, successors)
    return jnp.where(inside & in_range(successors, chain.shape[-1]), found, np.nan)


@compiled()
def _hitting_times(
    key: Array, chain: MarkovChain, states: Array, targets: Array, limit: Array
) -> tuple[Array, Report]:
    _require_one(chain)
    size, faults = chain.shape[0], Origin(states, None).faults(chain.shape)
    if targets.dtype != bool:
        faults.append(flag(~in_range(targets, size), Fault.INDEX_RANGE))
        if planned_size(targets.shape) > _MOST_TARGETS_COMPARED:
            marks = jnp.zeros(size, bool).at[targets]
            targets = marks.set(True, mode="drop", wrap_negative_indices=False)
    table = Table(chain._rows, chain.shape)
    times = first_arrivals(table, chain._is_sink, _bits.seed_of(key), states, targets, limit)
    return times, worst(*faults)


@compiled("num_steps", batch_last=True)
def _simulate(
    key: Array, chain: MarkovChain, origin: Origin, num_steps: int
) -> tuple[Array, Report]:
    _require_one(chain)
    states, actions = origin
    if actions is not None:
        actions = jnp.broadcast_to(actions, (num_steps, *states.shape))
    seed, steps = _bits.seed_of(key), _bits.counters((num_steps,))
    path = walk(Table(chain._rows, chain.shape), seed, Origin(states, actions), steps)
    return path, worst(*origin.faults(chain.shape[:-1]))
