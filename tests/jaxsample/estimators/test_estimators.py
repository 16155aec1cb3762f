import functools
import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import jaxsample as js
from jaxsample import estimators
from tests.support.programs import ROOT

KEY = jax.random.key(0)
CASES = json.loads((ROOT / "tests/data/unordered_set_cases.json").read_text())
TOY = json.loads((ROOT / "tests/data/bernoulli_toy.json").read_text())


def terms(log_probs, log_rest, costs):
    """The weights and score coefficients, as the surrogate's gradients show them."""

    def surrogate(costs, log_probs):
        subset = js.Subset(
            None, log_probs, log_probs > -np.inf, np.float32(log_rest), np.float32(0)
        )
        return estimators.unordered_set(subset, costs)

    return jax.grad(surrogate, (0, 1))(jnp.float32(costs), jnp.float32(log_probs))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
@pytest.mark.sweep
def test_reference_cases(case):
    weights, coefficients = terms(
        case["log_probs"], case["log_rest"], case.get("f", [1] * case["k"])
    )
    np.testing.assert_allclose(weights, case["weights"], rtol=1e-5)
    expected = np.array(case.get("score_coefficients", case["weights"]))
    np.testing.assert_allclose(coefficients, expected, rtol=1e-5, atol=1e-5 * abs(expected).max())


def by_recursion(p, rest, costs):
    @functools.cache
    def first(items):
        """The chance that all of `items` come before anything outside the sample."""
        total = rest + p[list(items)].sum()
        return sum(p[i] * first(items - {i}) for i in items) / total if items else 1.0

    everything = frozenset(range(len(p)))
    weights = np.array([p[s] * first(everything - {s}) / first(everything) for s in everything])
    baselines = [
        sum(
            p[t] * costs[t] * first(everything - {s, t}) / first(everything - {s})
            for t in everything
        )
        for s in everything
    ]
    return weights, weights * (costs - baselines)


@pytest.mark.parametrize("k", [2, 3, 7])
def test_random_cases_against_the_exact_recursion(k):
    rng = np.random.default_rng(k)
    for spread, rest in itertools.product([0.1, 1, 3, 8], [-25, -8, -1, 0, 4, 20]):
        log_probs = log_softmax(np.r_[rng.normal(size=k) * spread, rest]).astype(np.float32)
        costs, chances = rng.normal(size=k).astype(np.float32), np.exp(log_probs.astype(float))
        expected = by_recursion(chances[:-1], chances[-1], costs)
        weights, coefficients = terms(log_probs[:-1], log_probs[-1], costs)
        np.testing.assert_allclose(weights, expected[0], rtol=1e-5)
        np.testing.assert_allclose(
            coefficients, expected[1], atol=1e-5 * abs(expected[1]).max() + 2e-7
        )


@pytest.mark.parametrize("covered", [1e-9, 0.3, 0.999])
def test_a_sample_of_1024_in_linear_memory(covered):
    weights, _ = terms(np.full(1024, np.log(covered / 1024)), np.log1p(-covered), np.ones(1024))
    np.testing.assert_allclose(weights, 1 / 1024, rtol=1e-5)
    subset = js.without_replacement(KEY, 1024, logits=np.zeros(5000))
    compiled = jax.jit(estimators.unordered_set).lower(subset, subset.log_probs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 1024**2 / 2


# A model with four outcomes, whose costs depend on its one parameter too.
SLOPES, TARGETS = np.float32([1, -0.5, 0.2, 2]), np.float32([0.3, -1, 2, 0.5])
THETA = 0.4


def log_probs_at(theta):
    return jax.nn.log_softmax(SLOPES * theta + TARGETS / 2)


def costs_at(theta):
    return (TARGETS - theta) ** 2 + jnp.sin(theta * SLOPES)


def orders_0_to_2(function):
    return jax.jit(
        lambda x: jnp.stack([function(x), jax.grad(function)(x), jax.hessian(function)(x)])
    )(THETA)


def truth():
    return orders_0_to_2(lambda theta: (jnp.exp(log_probs_at(theta)) * costs_at(theta)).sum())


def all_subsets(log_probs, k):
    """Every ordered sample as one batched `Subset`, and the chance of each."""
    values = np.array(list(itertools.permutations(range(len(log_probs)), k)))
    p = jnp.exp(jax.lax.stop_gradient(log_probs))
    left = 1 - jax.nn.one_hot(values, len(p)).cumsum(1)
    rests = (left * p).sum(-1)
    chances = (p[values] / (rests + p[values])).prod(-1)
    mask = np.ones(values.shape, bool)
    return js.Subset(values, log_probs[values], mask, jnp.log(rests[:, -1]), None), chances


@pytest.mark.parametrize("k", [1, 2, 3, 4])
@pytest.mark.parametrize(
    "estimator",
    [
        estimators.unordered_set,
        functools.partial(estimators.unordered_set, baseline=False),
        estimators.sum_and_sample,
    ],
)
@pytest.mark.sweep
def test_unbiased_by_enumeration(estimator, k):
    def mean(theta):
        subsets, chances = all_subsets(log_probs_at(theta), k)
        return (chances * estimator(subsets, costs_at(theta)[subsets.values])).sum()

    np.testing.assert_allclose(orders_0_to_2(mean), truth(), rtol=2e-5)


@pytest.mark.parametrize("k", [1, 3])
def test_leave_one_out_is_unbiased_by_enumeration(k):
    def mean(theta):
        values = np.array(list(itertools.product(range(4), repeat=k)))
        draws = js.Draws(values, log_probs_at(theta)[values])
        chances = jax.lax.stop_gradient(jnp.exp(draws.log_probs.sum(-1)))
        return (chances * estimators.leave_one_out(draws, costs_at(theta)[values])).sum()

    np.testing.assert_allclose(orders_0_to_2(mean), truth(), rtol=2e-5)


def test_exact():
    def value(theta):
        support = js.whole_support(logits=jnp.append(log_probs_at(theta), -np.inf))
        return estimators.exact(support, jnp.append(costs_at(theta), np.nan))

    np.testing.assert_allclose(orders_0_to_2(value), truth(), rtol=2e-5)


def priority_mean(k, **options):
    """The expectation over every set, with the threshold integrated out by quadrature."""
    sets = np.array(list(itertools.combinations(range(4), k)))
    p = np.exp(np.asarray(log_probs_at(THETA), np.float64))
    thresholds, rests = np.linspace(-7, 25, 400)[:, None], 1 - p[sets].sum(-1)
    times = np.exp(-thresholds)
    density = (
        rests * times * np.exp(-rests * times) * -np.expm1(-p[sets] * times[..., None]).prod(-1)
    )
    chances = abs(density) * (thresholds[1] - thresholds[0])

    def mean(theta):
        values = np.broadcast_to(sets, (400, *sets.shape))
        scalars = np.broadcast_arrays(np.log(rests), thresholds)
        subsets = js.Subset(values, log_probs_at(theta)[values], values >= 0, *scalars)
        return (chances * estimators.priority(subsets, costs_at(theta)[values], **options)).sum()

    return orders_0_to_2(mean)


@pytest.mark.parametrize("k", [1, 2, 3])
@pytest.mark.parametrize("baseline", [True, False])
@pytest.mark.sweep
def test_priority_is_unbiased(k, baseline):
    np.testing.assert_allclose(priority_mean(k, baseline=baseline), truth(), rtol=1e-4)


def test_normalised_priority_is_biased_but_less_so_for_larger_k():
    errors = [abs(priority_mean(k, normalise=True) - truth())[:2] for k in (2, 3)]
    assert (errors[0] > 1e-3).all() and (errors[1] < errors[0]).all()


@pytest.mark.long
def test_two_nested_layers_against_enumeration():
    def second_layer(theta, first):
        return jax.nn.log_softmax(SLOPES * theta * first), costs_at(theta) * (first + theta)

    def inner_mean(theta, first):
        log_probs, costs = second_layer(theta, first)
        subsets, chances = all_subsets(log_probs, 2)
        return (chances * estimators.unordered_set(subsets, costs[subsets.values])).sum()

    def mean(theta):
        subsets, chances = all_subsets(log_probs_at(theta), 2)
        costs = jax.vmap(inner_mean, (None, 0))(theta, jnp.arange(4))[subsets.values]
        return (chances * estimators.unordered_set(subsets, costs)).sum()

    def expectation(theta):
        log_probs, costs = jax.vmap(second_layer, (None, 0))(theta, jnp.arange(4))
        return (jnp.exp(log_probs_at(theta)[:, None] + log_probs) * costs).sum()

    def sampled(key, theta):
        def inner(key, first):
            log_probs, costs = second_layer(theta, first)
            subset = js.without_replacement(key, 2, logits=log_probs)
            return estimators.unordered_set(subset, costs[subset.values])

        keys = jax.random.split(key, 3)
        subset = js.without_replacement(keys[0], 2, logits=log_probs_at(theta))
        return estimators.unordered_set(subset, jax.vmap(inner)(keys[1:], subset.values))

    expected = orders_0_to_2(expectation)
    np.testing.assert_allclose(orders_0_to_2(mean), expected, rtol=5e-5)
    moments = estimators.gradient_moments(KEY, sampled, THETA, 50_000, batch_size=4096)
    assert abs(moments.mean - expected[1]) < 5 * np.sqrt(moments.variance / 50_000) < 0.1


@pytest.mark.parametrize(
    "row", [r for r in TOY if r["k"] in (2, 4)], ids=lambda r: f"{r['eta']},{r['k']}"
)
@pytest.mark.parametrize("baseline", [True, False])
@pytest.mark.sweep
def test_the_bernoulli_toy_by_enumeration(row, baseline):
    bits = np.array(list(itertools.product([0, 1], repeat=3)), np.float32)
    costs = ((bits - np.float32([0.6, 0.51, 0.48])) ** 2).sum(-1)

    def surrogates(eta):
        subsets, chances = all_subsets(jax.nn.log_sigmoid((2 * bits - 1) * eta).sum(-1), row["k"])
        return estimators.unordered_set(subsets, costs[subsets.values], baseline=baseline), chances

    gradients, chances = jax.jacfwd(surrogates, has_aux=True)(float(row["eta"]))
    np.testing.assert_allclose((chances * gradients).sum(), row["grad"], rtol=1e-4)
    variance = (chances * (gradients - row["grad"]) ** 2).sum()
    np.testing.assert_allclose(
        variance, row["unordered_baseline" if baseline else "unordered_no_baseline"], rtol=1e-3
    )


@pytest.mark.parametrize("name", ["unordered_set", "priority", "sum_and_sample", "exact"])
@pytest.mark.sweep
def test_masked_costs_reach_neither_value_nor_gradient(name):
    def surrogate(theta):
        logits = jnp.append(log_probs_at(theta), -np.inf)
        subset = js.without_replacement(KEY, 6, logits=logits, allow_short=True)
        costs = costs_at(theta)[subset.values] + jnp.where(subset.mask, 0, np.nan)
        return getattr(estimators, name)(subset, costs)

    np.testing.assert_allclose(orders_0_to_2(surrogate), truth(), rtol=2e-5)


def test_the_wrong_kind_of_sample_is_an_error():
    logits, costs = np.zeros(3), np.ones(2)
    subset, draws = (
        draw(KEY, 2, logits=logits) for draw in (js.without_replacement, js.with_replacement)
    )
    beam = js.beam_search(2, lambda state, *_: (state, state), logits, 1)
    for estimator, sample in [
        (estimators.unordered_set, draws),
        (estimators.unordered_set, beam),
        (estimators.priority, beam),
        (estimators.sum_and_sample, draws),
        (estimators.leave_one_out, subset),
        (estimators.exact, draws),
    ]:
        with pytest.raises(TypeError, match="biased"):
            estimator(sample, costs)
    with pytest.raises(ValueError, match="whole support"):
        estimators.exact(beam, costs)
    with pytest.raises(ValueError, match="not distinct"):
        estimators.unordered_set(subset._replace(log_rest=np.log(2 / 3)), costs)
    with pytest.raises(ValueError, match="shape"):
        estimators.unordered_set(subset, costs[:, None])


def test_averaging_a_pytree():
    subset = js.without_replacement(KEY, 3, weights=[[1, 3, 0], [0, 0, 2]], allow_short=True)
    values = {"hot": jax.nn.one_hot(subset.values, 3), "nan": jnp.where(subset.mask, 1, np.nan)}
    means = estimators.average(estimators.weights(subset), values)
    np.testing.assert_allclose(means["hot"], [[0.25, 0.75, 0], [0, 0, 1]], rtol=1e-6)
    np.testing.assert_allclose(means["nan"], 1, rtol=1e-6)


def test_a_merged_cost_runs_once_for_each_distinct_value():
    values, calls = jnp.array([[1, 2], [0, 3], [1, 2], [1, 2]]), []

    def total(scale):
        def cost(value):
            jax.debug.callback(calls.append, value)
            return scale * value.prod()

        return estimators.merge(values).map(cost) @ jnp.arange(4.0)

    assert jax.jit(jax.value_and_grad(total))(3.0) == (30, 10)
    assert len(calls) == 2
    with pytest.raises(ValueError, match="more distinct values"):
        estimators.merge(values, size=1)


def test_gradient_moments_match_numpy():
    def noise(key):
        return 1000 + jax.random.normal(key, (2,))

    moments = estimators.gradient_moments(
        KEY, lambda key, p: p["w"] @ noise(key), {"w": jnp.ones(2)}, 70, batch_size=32
    )
    gradients = np.float64([noise(jax.random.fold_in(KEY, number)) for number in range(70)])
    np.testing.assert_allclose(moments.mean["w"], gradients.mean(0), rtol=1e-6)
    np.testing.assert_allclose(moments.variance["w"], gradients.var(0, ddof=1), rtol=1e-3)


@pytest.mark.parametrize("baseline", [100.0, 100, np.float32([100, -3]), jnp.float32(100)])
@pytest.mark.parametrize("name", ["unordered_set", "priority"])
@pytest.mark.sweep
def test_a_number_as_the_baseline_is_subtracted(name, baseline):
    def estimate(logits, costs, baseline):
        subset = js.without_replacement(KEY, 2, logits=logits)
        return getattr(estimators, name)(subset, costs, baseline=baseline).sum()

    logits, costs = jnp.stack([SLOPES, TARGETS]), jnp.array([[101.0, 99], [103, 100]])
    value, gradient = jax.value_and_grad(estimate)(logits, costs, baseline)
    shifted = costs - jnp.asarray(baseline)[..., None]
    np.testing.assert_allclose(gradient, jax.grad(estimate)(logits, shifted, False), rtol=1e-5)
    np.testing.assert_allclose(value, estimate(logits, costs, False), rtol=1e-6)
    with pytest.raises(ValueError, match="would bias"):
        estimate(logits, costs, costs)


def test_each_kind_of_sample_has_default_weights():
    np.testing.assert_allclose(
        estimators.weights(js.with_replacement(KEY, 4, weights=[1, 3])), 0.25
    )
    np.testing.assert_allclose(
        estimators.weights(js.whole_support(weights=[1, 3])), [0.25, 0.75], 1e-6
    )


@pytest.mark.parametrize(
    ("draw", "name"),
    [(js.without_replacement, "unordered_set"), (js.with_replacement, "leave_one_out")],
)
def test_large_float64_costs_keep_their_differences(draw, name):
    def estimate(logits, costs):
        return getattr(estimators, name)(draw(KEY, 3, logits=logits), costs)

    small = np.array([1.0, 2.0, 2.5])
    value, gradient = jax.value_and_grad(estimate)(jnp.asarray(SLOPES), 2e7 + small)
    np.testing.assert_allclose(value, 2e7, rtol=1e-6)
    np.testing.assert_allclose(gradient, jax.grad(estimate)(jnp.asarray(SLOPES), small), atol=1e-5)
    np.testing.assert_allclose(estimators.average(jnp.ones(3) / 3, 2e7 + small), 2e7, rtol=1e-6)
    with pytest.raises(ValueError, match="too large for float32"):
        estimate(SLOPES, 1e300 * small)


@pytest.mark.parametrize(
    ("offset", "costs"), [(20_000_001.0, np.array([1.0, 2])), (2**30, jnp.int32([1, 2]))]
)
def test_large_costs_and_baselines_keep_their_differences(offset, costs):
    def gradient(offset):
        def estimate(logits):
            subset = js.without_replacement(KEY, 2, logits=logits)
            return estimators.unordered_set(subset, costs + offset, baseline=offset)

        return jax.grad(estimate)(jnp.zeros(3))

    np.testing.assert_allclose(gradient(offset), gradient(0), atol=1e-6)
