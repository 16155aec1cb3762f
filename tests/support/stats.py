"""The suite's one statistical test."""

import numpy as np
from scipy import stats

# Under 1,000 tests at this level leave the suite a false-alarm budget of one in a thousand.
LEVEL = 1e-6
MIN_EXPECTED = 20


def p_value(counts, probabilities):
    """Pearson's chi-square, with rare outcomes pooled."""
    expected = probabilities * counts.sum()
    rare = expected < MIN_EXPECTED
    observed, expected = (np.append(x[~rare], x[rare].sum()) for x in (counts, expected))
    if expected[-1] < MIN_EXPECTED:
        observed, expected = (np.append(x[:-2], x[-2:].sum()) for x in (observed, expected))
    return stats.chi2.sf(((observed - expected) ** 2 / expected).sum(), len(expected) - 1)


def assert_follows(draws, weights):
    """The draws fit the weights, and a biased copy of them does not."""
    weights = np.asarray(weights, np.float64).ravel()
    probabilities = weights / weights.max() / (weights / weights.max()).sum()
    counts = np.bincount(np.asarray(draws).ravel(), minlength=len(weights))
    assert len(counts) == len(weights), "a draw is out of range"
    assert not counts[weights == 0].any(), "a zero weight was drawn"
    assert p_value(counts, probabilities) > LEVEL

    # The control moves a fifth of the draws from the first half of the mass to the second.
    first_half = np.cumsum(probabilities) - probabilities / 2 < 0.5
    biased = counts * np.where(first_half, 0.8, 1.2)
    biased *= counts.sum() / biased.sum()
    assert p_value(biased, probabilities) < LEVEL, "too few draws to see a bias"


def assert_uniform(draws, size):
    assert_follows(draws, np.ones(size))
