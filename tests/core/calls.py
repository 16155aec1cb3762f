"""One call of every core function, as `call(key, weights, check)` on a vector of weights."""

import jax.numpy as jnp
from jax.experimental.sparse import BCOO
from jax.tree_util import Partial

import jaxsample as js

SIZE = 300


def matrix_of(weights):
    return weights[:100].reshape(10, 10)


def states_of(count):
    return jnp.arange(count) % 10


def chain_of(weights, check):
    return js.MarkovChain.from_matrix(matrix_of(weights), check=check)


def sparse_chain_of(weights, check):
    indices = jnp.stack([jnp.arange(SIZE) % 10, jnp.arange(SIZE) % 7], axis=1)
    return js.MarkovChain.from_sparse(BCOO((weights, indices), shape=(10, 10)), check=check)


def next_logits(matrix, state, token, index):
    return matrix[token] + state, state + 1


def sequences_of(key, weights, check):
    step = Partial(next_logits, matrix_of(weights))
    return js.stochastic_beam_search(key, 3, step, jnp.zeros(10), 2, check=check).values


def estimate_of(key, weights, check):
    subset = js.without_replacement(key, 3, weights=weights, check=check)
    return js.estimators.unordered_set(subset, subset.values, check=check).astype("int32")


def priorities_of(key, weights, check):
    tree = js.SumTree.build(weights=weights[:60], check=check).update(
        states_of(12), weights[-12:], check=check
    )
    return tree.sample(key, 4, check=check) + tree.sample(key, 4, stratified=True, check=check)


def windows_of(key, weights, check):
    lengths = (weights * 9).astype("int32")
    segments = js.sample_segments(key, lengths, 4, 3, buckets=weights[:2], check=check)
    return js.gather_segments(jnp.arange(9 * SIZE, dtype="int32"), lengths, segments, check=check)


CALLS = {
    "sum tree": priorities_of,
    "segments": windows_of,
    "systematic": lambda key, w, check: js.resample(key, 7, weights=w, check=check),
    "residual": lambda key, w, check: js.resample(
        key, 7, weights=w[:5], scheme="residual", check=check
    ),
    "beam search": sequences_of,
    "estimator": estimate_of,
    "joint": lambda key, w, check: (
        js.joint_without_replacement(key, 2, logits=w[:9].reshape(3, 3), check=check).values
    ),
    "categorical": lambda key, w, check: js.categorical(key, logits=w, sample_shape=4, check=check),
    "table": lambda key, w, check: js.AliasTable.build(weights=w, check=check).sample(key, 4),
    "choice": lambda key, w, check: js.choice(key, SIZE, 4),
    "distinct choice": lambda key, w, check: js.choice(key, SIZE, 4, False, w, check=check),
    "weighted order": lambda key, w, check: js.choice(key, SIZE, SIZE, False, w, check=check),
    "short permutation": lambda key, w, check: js.permutation(key, 9),
    "permuted": lambda key, w, check: js.permuted(key, 999, states_of(4), check=check),
    "transition": lambda key, w, check: js.transition(key, matrix_of(w), states_of(6), check=check),
    "step": lambda key, w, check: chain_of(w, check).step(key, states_of(6), check=check),
    "simulate": lambda key, w, check: chain_of(w, check).simulate(
        key, states_of(20), 3, check=check
    ),
    "sparse": lambda key, w, check: sparse_chain_of(w, check).simulate(key, 0, 5, check=check),
}
