import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from tests.support.many_keys import assert_threshold_is_right, over_keys
from tests.support.oracles import normalise, ordered_probabilities, sequence_codes
from tests.support.stats import assert_follows

KEY = jax.random.key(0)
INF = np.inf


def test_an_ordered_top_k():
    weights = np.array([1, 0, 2, 3, 6, 2])
    subsets = over_keys(lambda key: js.without_replacement(key, 3, weights=weights))
    assert_follows(sequence_codes(subsets.values, 6), ordered_probabilities(weights, 3))
    np.testing.assert_allclose(np.exp(subsets.log_probs), normalise(weights)[subsets.values], 1e-6)
    assert subsets.mask.all()
    assert_threshold_is_right(subsets)


def test_gumbel_top_k_by_blocks_gives_the_right_threshold():
    logits = np.random.default_rng(0).normal(size=900) * 2
    assert_threshold_is_right(
        over_keys(lambda key: js.without_replacement(key, 4, logits=logits), 20_000)
    )


@pytest.mark.parametrize(("top", "depth"), [(3.3, -1e9), (1e9, 1), (200, -3e38), (0, -500)])
@pytest.mark.sweep
def test_equal_logits_far_below_the_top_are_equally_likely(top, depth):
    logits = np.float32([depth, top, depth, depth])
    subsets = over_keys(lambda key: js.without_replacement(key, 2, logits=logits), 20_000)
    assert_follows(subsets.values[:, 1], [1, 0, 1, 1])
    np.testing.assert_allclose(subsets.log_rest, depth - top + np.log(2), rtol=1e-6)


def test_log_rest_does_not_cancel_and_long_rows_sum_precisely():
    subset = js.without_replacement(KEY, 1, weights=np.float32([1, 1e-12, 2e-12]))
    np.testing.assert_allclose(subset.log_rest, np.log(3e-12), rtol=1e-6)
    subnormal = js.without_replacement(KEY, 1, weights=np.float32([1, 2.0**-140, 2.0**-139]))
    np.testing.assert_allclose(subnormal.log_rest, np.log(3 * 2.0**-140), rtol=1e-6)
    flat = js.without_replacement(KEY, 1, weights=np.full(2**24 + 9, 0.1, np.float32))
    np.testing.assert_allclose(flat.log_probs, -np.log(2**24 + 9), atol=1e-5)


def test_a_rest_below_the_range_of_float32_is_not_nothing():
    with jax.enable_x64():
        subset = js.without_replacement(KEY, 1, logits=jnp.array([0, -1e300]))
    assert subset.log_rest == np.finfo(np.float32).min


def test_too_few_items():
    weights = [[1, 2, 3], [0, 5, 0]]
    with pytest.raises(ValueError, match="1 are drawable in row 1"):
        js.without_replacement(KEY, 2, weights=weights)
    subset = js.without_replacement(KEY, 4, weights=weights, allow_short=True)
    np.testing.assert_array_equal(subset.mask, [[1, 1, 1, 0], [1, 0, 0, 0]])
    np.testing.assert_array_equal(subset.values[1], 1)
    np.testing.assert_array_equal(subset.log_probs > -INF, subset.mask)
    np.testing.assert_array_equal([subset.log_rest, subset.threshold], -INF)


def test_unchecked_bad_rows():
    subset = js.without_replacement(KEY, 2, weights=[[1, 2], [1, -1], [1, 0]], check=False)
    assert (subset.values[1:] == 2**31 - 1).all() and np.isnan(subset.log_probs[1:]).all()
    assert np.isfinite(subset.log_probs[0]).all()


@pytest.mark.parametrize("base", [2**60, -(2**63), 2**63 + 5, 2**63 - 5, 2**80])
def test_huge_integer_logits_keep_their_gaps(base):
    logits = [base, base, base, base + 30]
    assert (js.categorical(KEY, logits=logits, sample_shape=99) == 3).all()
    assert (js.resample(KEY, 9, logits=logits) == 3).all()
    np.testing.assert_allclose(
        js.whole_support(logits=logits).log_probs, [-30, -30, -30, 0], atol=1e-6
    )


def test_deep_int32_logits_keep_their_gaps():
    logits = jnp.tile(jnp.int32([2**30, 1, 0]), (9000, 1))
    assert_follows(js.without_replacement(KEY, 2, logits=logits).values[:, 1], [0, np.e, 1])


def test_long_rows_that_need_log_scores_share_their_memory():
    def draw(logits):
        return js.without_replacement(KEY, 3, logits=logits).values

    logits = np.full((16, 2**15 + 1), -1e9, np.float32)
    logits[np.arange(16), np.arange(16)] = 0
    logits[:, -1] = -1e8
    program = jax.jit(draw).lower(logits).compile()
    assert program.memory_analysis().temp_size_in_bytes < logits.nbytes
    values = np.asarray(program(logits))
    assert (values[:, 0] == np.arange(16)).all()
    assert (values[:, 1] == 2**15).all()
    assert len(np.unique(values[:, 2])) > 12  # each row has its own noise
