"""A Markov chain prepared for O(1) steps."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsample import _bits, _sparse, _urn
from jaxsample._bits import Purpose, Seed, Words
from jaxsample._checks import BAD_INDEX, enforce, worst
from jaxsample._inputs import read_count
from jaxsample._mesh import compiled
from jaxsample._rows import lane_aware, varying_like
from jaxsample._schedule import settle
from jaxsample._transition import (
    Origin,
    locate_origin,
    read_matrix,
    read_origin,
    require_matrix_shape,
)
from jaxsample._weights import Weights

# With fewer chains than this, a CPU spends longer starting a step's kernels than running them.
_FEW_CHAINS = 48


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MarkovChain:
    """A transition matrix, prepared so that a step costs O(1) a chain. A frozen pytree.

    The matrix is `[N, M]`, or `[N, A, M]` if steps depend on an action. Rows need no
    normalising, but each needs a non-zero weight: give a terminal state an edge to itself.
    With `check=False`, a bad row, state or action leads to `iinfo(int32).max`, and stays there.

    Attributes:
        shape: The shape of the matrix.

    Examples:
        >>> chain = js.MarkovChain.from_matrix([[0, 1, 0], [0, 0, 1], [1, 0, 0]])
        >>> chain.simulate(jax.random.key(0), 0, num_steps=4)
        Array([1, 2, 0, 1], dtype=int32)
    """

    _rows: _urn.Urn | _sparse.SparseUrn
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_matrix(cls, matrix: Any, *, check: bool = True) -> "MarkovChain":
        """Prepare a dense matrix, in O(matrix) time and 12 bytes an entry."""
        weights = read_matrix(matrix)
        return cls(enforce(_build_dense(weights), check, weights.locate), weights.values.shape)

    @classmethod
    def from_sparse(cls, matrix: Any, *, check: bool = True) -> "MarkovChain":
        """Prepare a SciPy sparse matrix, or a JAX `BCOO` or `BCSR`, of up to 2**29 entries.

        It takes 16 bytes a stored entry and 8 a row. Repeated entries add up.
        """
        if not any(hasattr(matrix, name) for name in ("tocoo", "to_bcoo", "n_sparse")):
            raise TypeError(f"expected a SciPy sparse matrix, BCOO or BCSR, got {type(matrix)}")
        shape = tuple(map(int, matrix.shape))
        require_matrix_shape(shape)
        edges = _sparse.read_edges(matrix)
        locate = functools.partial(_sparse.locate, edges, shape[:-1])
        return cls(enforce(_sparse.build(edges, math.prod(shape[:-1])), check, locate), shape)

    def step(self, key: Array, states: Any, actions: Any = None, *, check: bool = True) -> Array:
        """Draw each state's successor. `actions` broadcast against `states`."""
        origin = read_origin(self.shape[:-1], states, actions)
        locate = functools.partial(locate_origin, self.shape[:-1], states, actions)
        return enforce(_step(key, self, origin), check, locate)

    def simulate(
        self, key: Array, states: Any, num_steps: int, actions: Any = None, *, check: bool = True
    ) -> Array:
        """Run a chain from each of `states`, and return `[num_steps, *states.shape]`.

        The start is left out. `actions` broadcast to the shape of the result. For actions that
        depend on the state, call `step` in `lax.scan`.
        """
        if self.shape[0] != self.shape[-1]:
            raise ValueError(f"simulate needs as many successors as states, got {self.shape}")
        origin = read_origin(self.shape[:-1], states, actions)
        locate = functools.partial(locate_origin, self.shape[:-1], states, actions)
        return enforce(
            _simulate(key, self, origin, read_count(num_steps, "num_steps")), check, locate
        )


@compiled()
def _build_dense(weights: Weights) -> tuple[_urn.Urn, Array]:
    return _urn.from_weights(Weights(weights.values.reshape(-1, weights.size)))


def _advance(chain: MarkovChain, origin: Origin, words: Words) -> Array:
    row, inside = origin.row(chain.shape[:-1])
    return jnp.where(inside, chain._rows.draw(words, (row,)), BAD_INDEX)


@compiled()
def _step(key: Array, chain: MarkovChain, origin: Origin) -> tuple[Array, Array]:
    numbers = _bits.counters(jnp.broadcast_shapes(*(part.shape for part in origin.parts)))
    successors = _advance(chain, origin, _bits.words(_bits.seed_of(key), Purpose.URN, numbers))
    return settle(successors), worst(*origin.faults(chain.shape[:-1]))


@compiled("num_steps", batch_last=True)
def _simulate(
    key: Array, chain: MarkovChain, origin: Origin, num_steps: int
) -> tuple[Array, Array]:
    states, actions = origin
    if actions is not None:
        actions = jnp.broadcast_to(actions, (num_steps, *states.shape))
    seed, steps = _bits.seed_of(key), _bits.counters((num_steps,))
    path = lane_aware(_walk)(lax.stop_gradient(chain), seed, Origin(states, actions), steps)
    return path, worst(*origin.faults(chain.shape[:-1]))


def _walk(lanes: int, chain: MarkovChain, seed: Seed, start: Origin, steps: Array) -> Array:
    inputs = chain, seed, start, steps, _bits.counters(start.states.shape)
    if not 0 < start.states.size * lanes < _FEW_CHAINS:
        return _walk_together(*inputs)
    return lax.platform_dependent(*inputs, cpu=_walk_in_turn, default=_walk_together)


def _walk_together(
    chain: MarkovChain, seed: Seed, start: Origin, steps: Array, numbers: Array
) -> Array:
    def advance(origin: Origin, step: Array) -> Array:
        return settle(_advance(chain, origin, _bits.words(seed, Purpose.URN, numbers, step)))

    return _scan(advance, start, steps, chain, seed)


def _walk_in_turn(
    chain: MarkovChain, seed: Seed, start: Origin, steps: Array, numbers: Array
) -> Array:
    """The same paths, each from a scalar loop whose random words are made ahead of it."""

    @jax.custom_batching.sequential_vmap
    def walk(chain: MarkovChain, seed: Seed, start: Origin, steps: Array, number: Array) -> Array:
        words = jax.tree.map(settle, _bits.words(seed, Purpose.URN, number, steps))
        return _scan(functools.partial(_advance, chain), start, words, chain, seed)

    for _ in numbers.shape:
        walk = jax.vmap(walk, (None, None, Origin(0, 1), None, 0), out_axes=1)
    return walk(chain, seed, start, steps, numbers)


def _scan(
    advance: Callable[[Origin, Any], Array], start: Origin, noise: Any, *sources: Any
) -> Array:
    def body(states: Array, inputs: tuple[Any, Any]) -> tuple[Array, Array]:
        successors = advance(Origin(states, inputs[0]), inputs[1])
        return successors, successors

    return lax.scan(body, varying_like(start.states, start, *sources), (start.actions, noise))[1]
