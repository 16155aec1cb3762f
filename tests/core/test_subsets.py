import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, logsumexp

import jaxsample as js
from tests.oracles import normalise, ordered_probabilities, sequence_codes
from tests.stats import assert_follows, assert_uniform

KEY = jax.random.key(0)
INF = np.inf


def over_keys(function, count=60_000):
    return jax.device_get(jax.jit(jax.vmap(function))(jax.random.split(KEY, count)))


def assert_threshold_is_right(subsets):
    """Priority weights add up to one on average only if the threshold has its exact law."""
    totals = np.asarray(js.estimators.weights(subsets, "priority"), np.float64).sum(-1)
    assert abs(totals.mean() - 1) < 5 * totals.std() / np.sqrt(len(totals))
    np.testing.assert_allclose(
        np.exp(subsets.log_probs).sum(-1) + np.exp(subsets.log_rest), 1, rtol=1e-5
    )


def test_an_ordered_top_k():
    weights = np.array([1, 0, 2, 3, 6, 2])
    subsets = over_keys(lambda key: js.without_replacement(key, 3, weights=weights))
    assert_follows(sequence_codes(subsets.values, 6), ordered_probabilities(weights, 3))
    np.testing.assert_allclose(np.exp(subsets.log_probs), normalise(weights)[subsets.values], 1e-6)
    assert subsets.mask.all()
    assert_threshold_is_right(subsets)


def test_racing_by_blocks_gives_the_right_threshold():
    logits = np.random.default_rng(0).normal(size=900) * 2
    assert_threshold_is_right(
        over_keys(lambda key: js.without_replacement(key, 4, logits=logits), 20_000)
    )


@pytest.mark.parametrize(("top", "depth"), [(3.3, -1e9), (1e9, 1), (200, -3e38), (0, -500)])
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


# A Markov chain over three tokens, of which 2 ends the sequence, with a bias that grows.
TABLE = np.float32([[0.3, 0, -0.5], [1, -INF, 0], [np.nan] * 3])


def step(state, token, index):
    return jnp.asarray(TABLE)[token] + state["bias"], {"bias": state["bias"].at[token].add(0.4)}


def enumerate_sequences(length):
    log_probs = np.full((3,) * length, -INF)
    for sequence in itertools.product(range(3), repeat=length):
        total, bias, previous = 0.0, np.zeros(3), 0
        for token in sequence:
            if previous == 2:
                total += 0 if token == 2 else -INF
                continue
            total += log_softmax(TABLE[previous] + bias)[token]
            bias[previous] += 0.4
            previous = token
        log_probs[sequence] = total
    return log_probs.ravel()


SEARCH = (step, {"bias": np.zeros(3, np.float32)}, 3)


def test_beam_search_matches_exact_ordered_pairs():
    log_probs = enumerate_sequences(3)
    subsets = over_keys(lambda key: js.stochastic_beam_search(key, 2, *SEARCH, end_token=2))
    codes = sequence_codes(subsets.values, 3)
    assert_follows(sequence_codes(codes, 27), ordered_probabilities(np.exp(log_probs), 2))
    np.testing.assert_allclose(subsets.log_probs, log_probs[codes], atol=1e-5)
    assert_threshold_is_right(
        over_keys(lambda key: js.stochastic_beam_search(key, 4, *SEARCH, end_token=2))
    )


def test_ancestral_sampling():
    log_probs = enumerate_sequences(3)
    draws = js.ancestral_sampling(KEY, 50_000, *SEARCH, end_token=2)
    assert_follows(codes := sequence_codes(draws.values, 3), np.exp(log_probs))
    np.testing.assert_allclose(draws.log_probs, log_probs[codes], atol=1e-5)


def test_a_wide_plain_beam_is_the_whole_support_in_order():
    expected = np.sort(enumerate_sequences(3))[::-1]
    beam = js.beam_search(27, *SEARCH, end_token=2)
    np.testing.assert_allclose(beam.log_probs, expected, atol=1e-5)
    assert beam.log_rest == -INF
    narrow = js.beam_search(3, *SEARCH, end_token=2)
    left_out = np.delete(enumerate_sequences(3), sequence_codes(narrow.values, 3))
    np.testing.assert_allclose(narrow.log_rest, logsumexp(left_out), atol=1e-5)


def test_large_integer_logits_of_a_step_keep_their_differences():
    beam = js.beam_search(1, lambda state, *_: (state, state), jnp.int32([0, 1]) + 2**30, 1)
    np.testing.assert_allclose(beam.log_probs, -np.log1p(np.exp(-1)), rtol=1e-6)


def test_steps_with_vocabularies_of_different_sizes():
    steps = [lambda state, token, index, size=size: (jnp.zeros(size), state) for size in (2, 1, 3)]
    subset = js.stochastic_beam_search(KEY, 7, steps, None, 3)
    assert sorted(subset.values[subset.mask].tolist()) == [
        [a, 0, b] for a in (0, 1) for b in range(3)
    ]


def test_gradients_reach_the_state_and_closures():
    def total(bias, table):
        def model(state, token, index):
            return table[token] + state, state * 0.5

        subset = js.stochastic_beam_search(KEY, 3, model, bias, 4)
        return subset.log_probs.sum(), subset.values

    def rescored(bias, table, values):
        previous = jnp.pad(values[:, :-1], ((0, 0), (1, 0)))
        log_probs = jax.nn.log_softmax(table[previous] + bias * 0.5 ** jnp.arange(4)[:, None])
        return jnp.take_along_axis(log_probs, values[..., None], -1).sum()

    point = jnp.arange(3.0), jnp.eye(3)
    ours, values = jax.grad(total, (0, 1), has_aux=True)(*point)
    for found, expected in zip(ours, jax.grad(rescored, (0, 1))(*point, values), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_model_that_has_changed_is_traced_again():
    class Model:
        def step(self, state, token, index):
            return self.logits, state

    model = Model()
    for best in 0, 1:
        model.logits = jnp.eye(2)[best]
        assert js.beam_search(1, model.step, None, 1).values == best


def test_bad_logits_on_a_live_beam_raise():
    with pytest.raises(ValueError, match="a logit is NaN"):
        js.stochastic_beam_search(KEY, 9, *SEARCH)
    with pytest.raises(ValueError, match="end_token"):
        js.stochastic_beam_search(KEY, 2, *SEARCH, end_token=3)
    with pytest.raises(ValueError, match=r"NaN at index \(2, 0\)"):
        js.joint_without_replacement(KEY, 2, logits=TABLE)


@pytest.mark.parametrize("mask", [-1e9, -3e38, -60])
def test_joint_values_far_below_the_top_are_equally_likely(mask):
    logits = np.float32([[0, mask], [0, mask]])
    subsets = over_keys(lambda key: js.joint_without_replacement(key, 2, logits=logits), 9000)
    assert_follows(sequence_codes(subsets.values[:, 1], 2), [0, 1, 1, 0])


@pytest.mark.parametrize("mask", [-1e9, -1e15, -1e30])
def test_sequences_under_three_masks_are_equally_likely(mask):
    logits = np.tile(np.float32([0, mask]), (6000, 4, 1))
    last = js.joint_without_replacement(KEY, 12, logits=logits).values[:, 11]
    assert (last.sum(-1) == 3).all()
    assert_uniform(last.argmin(-1), 4)


def test_sequences_under_a_deep_mask_keep_their_odds():
    logits = np.array([[0, -1e9 + 1], [0, -1e9], [np.log(3), 0]])
    subset = js.joint_without_replacement(KEY, 4, logits=np.tile(logits, (40_000, 1, 1)))
    deep = np.outer([0, 1, np.e, 0], [3, 1]).ravel()
    codes = sequence_codes(subset.values[:, 2:], 2)
    assert_follows(sequence_codes(codes, 8), ordered_probabilities(deep, 2))


def test_a_plain_beam_ranks_sequences_under_a_deep_mask():
    logits = jnp.array([[0, -1e9, -INF], [-1, 0, -2]])
    beam = js.beam_search(5, lambda state, token, index: (logits[index], state), None, 2)
    assert beam.values.tolist() == [[0, 1], [0, 0], [0, 2], [1, 1], [1, 0]]


# The prefix (1,) is the likeliest, and has no continuation.
MAZE = np.float32([[0, 1, 0.5], [-INF] * 3, [0.3, 0, 1]])
IN_THE_MAZE = (lambda state, token, index: (jnp.asarray(MAZE)[token], state), None, 2)
WAYS_OUT = normalise(logits=MAZE[0])[:, None] * [
    normalise(logits=MAZE[0]),
    [0] * 3,
    normalise(logits=MAZE[2]),
]


@pytest.mark.parametrize("check", [True, False])
def test_a_dead_end_is_dropped(check):
    beam = js.beam_search(2, *IN_THE_MAZE, check=check)
    assert beam.values.tolist() == [[2, 2], [2, 0]] and beam.mask.all()
    subset = js.stochastic_beam_search(KEY, 7, *IN_THE_MAZE, check=check)
    codes = sequence_codes(subset.values[subset.mask], 3)
    assert sorted(codes) == [0, 1, 2, 6, 7, 8]
    np.testing.assert_allclose(np.exp(subset.log_probs[:6]), WAYS_OUT.ravel()[codes], rtol=1e-5)
    with pytest.raises(ValueError, match="dead ends"):
        js.estimators.unordered_set(subset, jnp.ones(7))


def test_dead_ends_do_not_bias_what_is_drawn():
    subsets = over_keys(lambda key: js.stochastic_beam_search(key, 2, *IN_THE_MAZE))
    codes = sequence_codes(subsets.values, 3)
    assert_follows(codes[:, 0], WAYS_OUT)
    # Each sequence is included exactly when its score passes the threshold.
    weights = np.asarray(js.estimators.weights(subsets, "priority", check=False), np.float64)
    found = np.stack([(weights * (codes == code)).sum(-1) for code in range(9)], axis=-1)
    error = found.std(0) / np.sqrt(len(found))
    assert (abs(found.mean(0) - WAYS_OUT.ravel()) <= 5 * error).all() and error.max() < 2e-3
    draws = js.ancestral_sampling(KEY, 20_000, *IN_THE_MAZE)
    assert_follows(sequence_codes(draws.values[draws.log_probs > -INF], 3), WAYS_OUT)
    assert (draws.values[draws.log_probs == -INF] == 2**31 - 1).all()
    assert np.isnan(js.estimators.leave_one_out(draws, np.ones(20_000)))
    with pytest.raises(ValueError, match="dead end"):
        js.estimators.weights(draws)


def test_a_search_with_no_way_out_raises():
    with pytest.raises(ValueError, match=r"dead end.* at step 1"):
        js.beam_search(1, *IN_THE_MAZE)
    assert not js.beam_search(1, *IN_THE_MAZE, check=False).mask.any()


def test_a_dead_end_spoils_no_gradient():
    def total(bias):
        beam = js.beam_search(2, lambda s, t, _: (jnp.asarray(MAZE)[t] + s, s), bias, 2)
        return beam.log_probs.sum()

    expected = [1, 0, 3] - 2 * normalise(logits=MAZE[0]) - 2 * normalise(logits=MAZE[2])
    np.testing.assert_allclose(jax.grad(total)(jnp.zeros(3)), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "as_model", [lambda function: function, partial], ids=["function", "object"]
)
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, lambda f: jax.jit(jax.vmap(f))])
@pytest.mark.parametrize("search", [js.stochastic_beam_search, js.ancestral_sampling])
def test_the_model_stops_when_every_beam_has_ended(search, transform, as_model):
    calls = []

    def ends_at_step_2(state, token, index):
        jax.debug.callback(calls.append, index)
        return jnp.where(index < 2, jnp.array([0, 0, -INF]), jnp.array([-INF, -INF, 0])), state

    model = as_model(ends_at_step_2)
    run = transform(
        lambda key: search(key[0] if key.ndim else key, 2, model, None, 200, end_token=2)
    )
    sample = jax.block_until_ready(run(KEY[None]))
    jax.effects_barrier()
    assert sorted(map(int, calls)) == [0, 1, 2]
    assert (sample.values[..., :2] < 2).all() and (sample.values[..., 2:] == 2).all()
    np.testing.assert_allclose(sample.log_probs, np.log(1 / 4), rtol=1e-6)


def test_a_search_gives_the_same_eagerly_and_compiled():
    def search():
        return js.stochastic_beam_search(KEY, 3, partial(step), SEARCH[1], 9, end_token=2)

    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, 1e-5), search(), jax.jit(search)())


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


def test_a_python_number_as_the_state_takes_the_models_dtype():
    def rising(state, token, index):
        return jnp.array([1.0, state, -INF]), state + 0.75

    assert js.beam_search(1, rising, 0, 3, end_token=2).values.tolist() == [[0, 0, 1]]
