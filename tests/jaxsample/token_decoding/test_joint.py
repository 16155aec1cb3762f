import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import jaxsample as js
from tests.support.many_keys import assert_threshold_is_right, over_keys
from tests.support.oracles import normalise, ordered_probabilities, sequence_codes
from tests.support.stats import assert_follows, assert_uniform

KEY = jax.random.key(0)
INF = np.inf


def test_bad_log_odds_are_named_by_their_own_place():
    with pytest.raises(ValueError, match=r"NaN at index 1$"):
        js.joint_without_replacement(KEY, 2, bernoulli_logits=[0, np.nan])


def test_joint_values_of_independent_variables():
    logits = np.array([[0, 1, -INF], [0.5, 0, 1]])
    joint = np.outer(*normalise(logits=logits)).ravel()
    subsets = over_keys(lambda key: js.joint_without_replacement(key, 3, logits=logits))
    codes = sequence_codes(subsets.values, 3)
    assert_follows(sequence_codes(codes, 9), ordered_probabilities(joint, 3))
    np.testing.assert_allclose(np.exp(subsets.log_probs), joint[codes], rtol=1e-5)
    assert_threshold_is_right(subsets)


def test_joint_rows_are_independent_and_short_supports_are_masked():
    subset = js.joint_without_replacement(KEY, 3, bernoulli_logits=np.tile([0, INF], (9000, 1)))
    np.testing.assert_array_equal(subset.mask, np.tile([True, True, False], (9000, 1)))
    assert (subset.values[..., 1] == 1).all()
    assert_uniform(subset.values[::2, 0, 0] * 2 + subset.values[1::2, 0, 0], 4)


def test_log_probabilities_near_minus_500():
    logits = np.random.default_rng(0).normal(size=(135, 64)).astype(np.float32)
    subset = js.joint_without_replacement(KEY, 8, logits=logits)
    expected = log_softmax(logits.astype(np.float64), -1)[np.arange(135), subset.values].sum(-1)
    assert expected.max() < -450
    np.testing.assert_allclose(subset.log_probs, expected, rtol=1e-6)
    np.testing.assert_allclose(js.estimators.weights(subset), 1 / 8, rtol=1e-5)


@pytest.mark.parametrize("mask", [-1e9, -3e38, -60])
@pytest.mark.sweep
def test_joint_values_far_below_the_top_are_equally_likely(mask):
    logits = np.float32([[0, mask], [0, mask]])
    subsets = over_keys(lambda key: js.joint_without_replacement(key, 2, logits=logits), 9000)
    assert_follows(sequence_codes(subsets.values[:, 1], 2), [0, 1, 1, 0])
