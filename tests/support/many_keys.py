"""Samples from many keys at once."""

import jax
import numpy as np

import jaxsample as js


def over_keys(function, count=60_000):
    return jax.device_get(jax.jit(jax.vmap(function))(jax.random.split(jax.random.key(0), count)))


def assert_threshold_is_right(subsets):
    """Priority weights add up to one on average only if the threshold has its exact law."""
    totals = np.asarray(js.estimators.weights(subsets, "priority"), np.float64).sum(-1)
    assert abs(totals.mean() - 1) < 5 * totals.std() / np.sqrt(len(totals))
    np.testing.assert_allclose(
        np.exp(subsets.log_probs).sum(-1) + np.exp(subsets.log_rest), 1, rtol=1e-5
    )
