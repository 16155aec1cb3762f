"""Exact probabilities: those that the weights call for, and those that the samplers imply."""

import itertools

import jax
import numpy as np

from jaxsample._src.algorithms.tree_descent import draw_branch, gather_children, pairwise_sum
from jaxsample._src.numerics.variates import fraction_as_float


def normalise(weights=None, logits=None):
    if weights is None:
        logits = np.asarray(logits).astype(np.float64)
        weights = np.exp(logits - logits.max(-1, keepdims=True))
    weights = np.asarray(weights).astype(np.float64)
    weights = weights / weights.max(-1, keepdims=True)
    return weights / weights.sum(-1, keepdims=True)


def assert_exact(implied, true):
    np.testing.assert_allclose(implied, true, rtol=1e-5, atol=1e-15)
    assert not implied[true == 0].any()


def share_of_words(predicate, shape):
    """The share of 64-bit words for which a monotone `predicate(high, low)` is as it is at 0."""

    def at(words):
        return np.asarray(predicate((words >> 32).astype(np.uint32), words.astype(np.uint32)))

    last = np.zeros(shape, np.uint64)
    at_zero = at(last)
    for bit in reversed(range(64)):
        trial = last | np.uint64(1 << bit)
        last = np.where(at(trial) == at_zero, trial, last)
    return at_zero, (last.astype(np.float64) + 1) / 2.0**64


@jax.jit
def _fork(left, right, high, low):
    return draw_branch(left, right, fraction_as_float(high, low))


def spread(masses, reach):
    """What the forks among `masses` give each of them, by counting the words on either side."""
    if len(masses) == 1:
        return [reach]
    half = 1 << (len(masses) - 1).bit_length() - 1
    left, right = pairwise_sum(masses[:half]), pairwise_sum(masses[half:])
    right_at_zero, share = share_of_words(lambda *words: _fork(left, right, *words), left.shape)
    return spread(masses[:half], reach * np.where(right_at_zero, 1 - share, share)) + spread(
        masses[half:], reach * np.where(right_at_zero, share, 1 - share)
    )


def fold_probabilities(folded):
    """What the forks of one folded row give each item."""
    layers = [np.asarray(x) for x in (folded.weights.mass(folded.row_max), *folded.levels)]
    reach = np.ones(1)
    for layer in reversed(layers):
        size, length = len(layer), len(reach)
        starts = np.arange(0, size, length)[:, None]
        children = np.minimum(starts, size - length) + np.arange(length)
        masses = np.where(children >= starts, layer[children], 0)
        reach = np.bincount(children.ravel(), np.ravel(spread(list(masses), reach)), size)
    return reach


def tree_probabilities(tree):
    """What the forks of one row's tree give each item."""
    reach = np.ones(1)
    for layer in reversed([tree.weights.mass(tree.row_max), *tree.levels[:-1]]):
        masses = gather_children(layer, (), np.arange(len(reach), dtype=np.int32))
        masses = [np.broadcast_to(mass, reach.shape) for mass in masses]
        reach = np.stack(spread(masses, reach), -1).ravel()
        assert not reach[len(layer) :].any()
        reach = reach[: len(layer)]
    return reach


def urn_probabilities(keep, pool, items=None, size=None):
    """What one row's slots and pool give each item."""
    keep = np.asarray(keep, np.float64)
    items = np.arange(len(keep)) if items is None else np.asarray(items)
    size = size or len(keep)
    direct = np.bincount(items, keep, size) / (2 * len(keep))
    return direct + (1 - direct.sum()) * np.bincount(np.asarray(pool), minlength=size) / len(pool)


def ordered_probabilities(weights, k):
    """The chance of each sequence of k successive draws, as an array with k axes."""
    weights = np.asarray(weights, np.float64)
    chances = np.zeros((len(weights),) * k)
    for sequence in itertools.permutations(np.flatnonzero(weights), k):
        left = [np.delete(weights, sequence[:i]).sum() for i in range(k)]
        chances[sequence] = np.prod(weights[list(sequence)] / left)
    return chances


def sequence_codes(sequences, size):
    """Each sequence's flat position in `ordered_probabilities`."""
    sequences = np.asarray(sequences)
    return np.ravel_multi_index(tuple(np.moveaxis(sequences, -1, 0)), (size,) * sequences.shape[-1])
