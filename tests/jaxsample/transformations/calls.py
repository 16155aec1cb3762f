"""One call of every core function, as `call(key, weights, check)` on a vector of weights.

No call slices the weights itself, so that a test can tell what the library does to their producer.
"""

import jax
import jax.numpy as jnp
from jax.experimental.sparse import BCOO
from jax.tree_util import Partial

import jaxsample as js

SIDE = 17
SIZE = SIDE**2


def matrix_of(weights):
    return weights.reshape(SIDE, SIDE)


def states_of(count):
    return jnp.arange(count, dtype="int32") % SIDE


def count_of(weights):
    """A traced number from 100 to 199."""
    return (weights.sum() * 7).astype("int32") % 100 + 100


def rounded(values):
    return (values * 100).astype("int32")


def chain_of(weights, check):
    return js.MarkovChain.from_matrix(matrix_of(weights), check=check)


def sparse_chain_of(weights, check):
    """Its last row is empty, and some entries repeat."""
    indices = jnp.stack([jnp.arange(SIZE) % (SIDE - 1), jnp.arange(SIZE) % 7], axis=1)
    matrix = BCOO((weights, indices), shape=(SIDE, SIDE))
    return js.MarkovChain.from_sparse(matrix, empty_rows="stay", check=check)


def sparse_path_of(key, weights, check):
    chain = sparse_chain_of(weights, check)
    path = chain.simulate(key, 0, 5, check=check)
    return path[1:] + rounded(chain.log_prob(path[:-1], path[1:]))


def hitting_times_of(key, weights, check):
    chain = js.MarkovChain.from_logits(matrix_of(weights), empty_rows="stay", check=check)
    return chain.hitting_times(key, states_of(6), 9, 20, check=check) + rounded(
        chain.log_prob(0, 1)
    )


def next_logits(matrix, state, token, index):
    return matrix[token] + state, state + 1


def sequences_of(key, weights, check, search=js.stochastic_beam_search, **options):
    step = Partial(next_logits, matrix_of(weights))
    return search(key, 3, step, jnp.zeros(SIDE), 2, check=check, **options).values


def estimate_of(key, weights, check):
    subset = js.without_replacement(key, 3, weights=weights, check=check)
    return js.estimators.unordered_set(subset, subset.values, check=check).astype("int32")


def priorities_of(key, weights, check):
    places = jnp.arange(SIZE)
    tree = js.SumTree.build(weights=weights, check=check)
    tree = tree.update(places // 9, weights, where=places % 2 == 0, check=check)
    drawn = tree.sample(key if key.ndim else jax.random.clone(key), 4, check=check)
    drawn += tree.sample(key, 4, stratified=True, check=check)
    return drawn + rounded(tree.importance_weights(3, 0.5, "buffer") + tree.max + tree.get(2))


def windows_of(key, weights, check):
    lengths, steps = jnp.arange(SIZE, dtype="int32") % 9, jnp.arange(9 * SIZE, dtype="int32")
    segments = js.sample_segments(key, lengths, 4, 3, buckets=weights, check=check)
    in_a_ring = js.gather_segments(steps[:20], lengths, segments, starts=2 * lengths, check=check)
    return js.gather_segments(steps, lengths, segments, check=check) + in_a_ring


CALLS = {
    "categorical": lambda key, w, check: js.categorical(key, logits=w, sample_shape=4, check=check),
    "sum tree": priorities_of,
    "segments": windows_of,
    "systematic": lambda key, w, check: js.resample(key, 7, weights=w, check=check),
    "residual": lambda key, w, check: js.resample(
        key, 7, weights=w, scheme="residual", check=check
    ),
    "beam search": lambda key, w, check: sequences_of(key, w, check, end_token=1),
    "ancestral": lambda key, w, check: sequences_of(key, w, check, js.ancestral_sampling),
    "estimator": estimate_of,
    "joint": lambda key, w, check: (
        js.joint_without_replacement(key, 2, logits=matrix_of(w), check=check).values
    ),
    "table": lambda key, w, check: js.AliasTable.build(weights=w, check=check).sample(key, 4),
    "choice": lambda key, w, check: js.choice(key, count_of(w), 4, check=check),
    "distinct choice": lambda key, w, check: js.choice(key, SIZE, 4, False, w, check=check),
    "of a traced number": lambda key, w, check: js.choice(key, count_of(w), 4, False, check=check),
    "weighted order": lambda key, w, check: js.choice(key, SIZE, SIZE, False, w, check=check),
    "short permutation": lambda key, w, check: js.permutation(
        key, rounded(matrix_of(w)), independent=True
    ),
    "permuted": lambda key, w, check: js.permuted(key, 999, states_of(4), check=check),
    "transition": lambda key, w, check: js.transition(key, matrix_of(w), states_of(6), check=check),
    "step": lambda key, w, check: chain_of(w, check).step(
        key, states_of(6), where=states_of(6) > 0, check=check
    ),
    "simulate": lambda key, w, check: chain_of(w, check).simulate(
        key, states_of(20), 3, check=check
    ),
    "hitting times": hitting_times_of,
    "sparse": sparse_path_of,
}
