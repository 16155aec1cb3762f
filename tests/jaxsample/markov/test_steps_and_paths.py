import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR

import jaxsample as js
from jaxsample._src.backend.tuning import MAX_UNBROKEN_PATH_LENGTH, MIN_LOCKSTEP_CHAINS
from tests.support.oracles import normalise
from tests.support.stats import assert_follows

KEY = jax.random.key(0)


def random_matrix(*shape):
    rng = np.random.default_rng(0)
    matrix = (
        rng.random(shape) * (rng.random(shape) < 0.6) * 10 ** rng.uniform(-9, 9, (*shape[:-1], 1))
    )
    matrix[..., 0] += matrix.max(-1) + 1e-12
    return matrix.astype(np.float32)


def assert_moves_follow(matrix, rows, successors):
    rows, matrix = np.asarray(rows).ravel(), matrix.reshape(-1, matrix.shape[-1])
    visits = np.bincount(rows, minlength=len(matrix))[:, None]
    assert_follows(rows * matrix.shape[1] + np.ravel(successors), visits * normalise(matrix))


CHAINS = {
    "dense": js.MarkovChain.from_matrix,
    "scipy": lambda matrix: js.MarkovChain.from_sparse(scipy.sparse.coo_array(matrix)),
}
STEPS = {
    "transition": lambda matrix, *origin: js.transition(KEY, matrix, *origin),
    "one a key": lambda matrix, *origin: jax.vmap(lambda key, *x: js.transition(key, matrix, *x))(
        jax.random.split(KEY, len(origin[0])), *origin
    ),
    "dense": lambda matrix, *origin: CHAINS["dense"](matrix).step(KEY, *origin),
    "sparse": lambda matrix, *origin: CHAINS["scipy"](matrix).step(KEY, *origin),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("shape", [(4, 6), (7, 70), (3, 2, 11)])
@pytest.mark.sweep
def test_one_step(step, shape):
    matrix = random_matrix(*shape)
    rows = np.arange(100_000) % np.prod(shape[:-1])
    assert_moves_follow(matrix, rows, STEPS[step](matrix, *np.unravel_index(rows, shape[:-1])))


@pytest.mark.parametrize("kind", CHAINS)
@pytest.mark.parametrize(("start", "steps"), [((), 100_000), ((2, 3), 20_000), ((500,), 200)])
@pytest.mark.sweep
def test_simulate(kind, start, steps):
    matrix = random_matrix(9, 9)
    path = np.asarray(CHAINS[kind](matrix).simulate(KEY, np.full(start, 2), steps))
    assert path.shape == (steps, *start)
    assert_moves_follow(matrix, path[:-1], path[1:])


@pytest.mark.parametrize("count", [3, 100])
def test_simulate_follows_the_actions_and_leaves_out_the_start(count):
    moves = np.stack([np.roll(np.eye(7), shift, 1) for shift in range(3)], 1)
    actions = np.random.default_rng(0).integers(3, size=(5, count))
    start = np.arange(count) % 7
    path = js.MarkovChain.from_matrix(moves).simulate(KEY, start, 5, actions)
    np.testing.assert_array_equal(path, (start + actions.cumsum(0)) % 7)


def test_a_chain_on_its_own_takes_the_path_that_it_would_among_many():
    chain = js.MarkovChain.from_matrix(random_matrix(8, 2, 8))
    steps = MAX_UNBROKEN_PATH_LENGTH + 77
    actions = np.random.default_rng(0).integers(2, size=(steps, MIN_LOCKSTEP_CHAINS))
    together = chain.simulate(KEY, np.full(MIN_LOCKSTEP_CHAINS, 3), steps, actions)
    for length in 3000, steps:
        alone = chain.simulate(KEY, 3, length, actions[:length, 0])
        np.testing.assert_array_equal(alone, together[:length, 0])


def test_chains_are_independent():
    path = js.MarkovChain.from_matrix(np.ones((5, 5))).simulate(KEY, [0, 0], 20_000)
    assert_follows(path[:, 0] * 5 + path[:, 1], np.ones(25))


def test_no_states_and_no_steps():
    chain = js.MarkovChain.from_matrix(np.eye(2))
    assert chain.simulate(KEY, [0], 0).shape == (0, 1)
    assert chain.simulate(KEY, [], 3).shape == (3, 0)
    assert js.transition(KEY, np.eye(2), []).shape == (0,)


@pytest.mark.parametrize(
    "convert",
    [
        scipy.sparse.csr_matrix,
        scipy.sparse.csc_array,
        scipy.sparse.lil_array,
        BCOO.fromdense,
        BCSR.fromdense,
        lambda matrix: BCOO.fromdense(matrix, nse=200),
        lambda matrix: BCOO.fromdense(matrix, n_batch=1),
    ],
)
@pytest.mark.sweep
def test_every_sparse_format(convert):
    matrix, states = random_matrix(6, 12), np.arange(60_000) % 6
    chain = js.MarkovChain.from_sparse(convert(matrix))
    assert_moves_follow(matrix, states, chain.step(KEY, states))


def test_repeated_sparse_entries_add_up():
    matrix = scipy.sparse.coo_array(([1, 1, 1], ([0, 0, 0], [1, 0, 1])), shape=(1, 2))
    assert_follows(js.MarkovChain.from_sparse(matrix).step(KEY, np.zeros(9999, int)), [1, 2])


@pytest.mark.long
def test_a_large_sparse_chain_with_uneven_degrees():
    size, rng = 10**6, np.random.default_rng(0)
    rows = np.r_[np.arange(size), (size * rng.random(9 * size) ** 4).astype(int)]
    matrix = scipy.sparse.csr_array(
        (rng.random(len(rows)), (rows, rng.integers(size, size=len(rows))))
    )
    chain = js.MarkovChain.from_sparse(matrix)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(chain)) < 18 * matrix.nnz
    path = np.asarray(chain.simulate(KEY, np.arange(1000), 20))
    assert matrix[path[:-1].ravel(), path[1:].ravel()].all()


@pytest.mark.parametrize("mapped", [False, True])
def test_rows_are_not_copied_for_each_state(mapped):
    keys = jax.random.split(KEY, 10**5) if mapped else KEY
    step = jax.jit(jax.vmap(js.transition, (0, None, 0)) if mapped else js.transition)
    compiled = step.lower(keys, jnp.ones((1000, 1000)), jnp.zeros(10**5, int)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * 10**7


def test_bad_arguments():
    with pytest.raises(ValueError, match="matrix must be"):
        js.transition(KEY, [1, 2], 0)
    with pytest.raises(TypeError, match="actions"):
        js.transition(KEY, np.ones((2, 2, 2)), 0)
    with pytest.raises(TypeError, match="integers"):
        js.transition(KEY, np.eye(2), [0.0])
    with pytest.raises(TypeError, match="from_sparse"):
        js.MarkovChain.from_matrix(scipy.sparse.eye_array(2))
    with pytest.raises(TypeError, match="sparse"):
        js.MarkovChain.from_sparse(np.eye(2))
    with pytest.raises(ValueError, match="as many successors"):
        js.MarkovChain.from_matrix(np.ones((2, 3))).simulate(KEY, 0, 1)
