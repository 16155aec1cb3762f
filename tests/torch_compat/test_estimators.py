import inspect
import itertools
import pickle

import numpy as np
import pytest
import torch

import jaxsample as js
import torch_compat as tc
from jaxsample.estimators._rule import RULES
from tests.support.oracles import ordered_probabilities, sequence_codes
from tests.support.programs import run_code
from tests.support.stats import assert_follows

SLOPES, ROWS = torch.tensor([1, -0.5, 0.2, 2]), 40_000


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def orders_0_to_2(function):
    theta = torch.full((ROWS, 1), 0.4, requires_grad=True)
    results = [function(SLOPES * theta, (SLOPES - theta) ** 2)]
    for _ in range(2):
        results += torch.autograd.grad(results[-1].sum(), theta, create_graph=True)
    return torch.stack([result.detach().reshape(-1) for result in results])


@pytest.mark.parametrize(
    ("estimator", "draw"),
    [
        (tc.estimators.unordered_set, lambda x: tc.without_replacement(2, logits=x)),
        (
            tc.estimators.unordered_set,
            lambda x: tc.without_replacement(6, weights=x.exp(), allow_short=True),
        ),
        (tc.estimators.priority, lambda x: tc.without_replacement(3, logits=x)),
        (tc.estimators.sum_and_sample, lambda x: tc.without_replacement(2, logits=x.double())),
        (tc.estimators.leave_one_out, lambda x: tc.with_replacement(2, logits=x)),
        (tc.estimators.exact, lambda x: tc.whole_support(logits=x)),
    ],
)
@pytest.mark.sweep
def test_unbiased_through_autograd(estimator, draw):
    def surrogate(logits, costs):
        sample = draw(logits)
        return estimator(sample, costs.gather(-1, sample.values))

    found = orders_0_to_2(surrogate)
    expected = orders_0_to_2(lambda logits, costs: (logits.softmax(-1) * costs).sum(-1))[:, 0]
    margin = 5 * found.std(1) / ROWS**0.5 + 1e-5
    assert ((found.mean(1) - expected).abs() < margin).all()
    assert (margin < 0.1).all()


def test_joint_values():
    log_odds = torch.tensor([0.5, -1.0], requires_grad=True)
    subset = tc.joint_without_replacement(2, bernoulli_logits=log_odds.expand(ROWS, 2))
    expected = (
        torch.distributions.Bernoulli(logits=log_odds).log_prob(subset.values.float()).sum(-1)
    )
    torch.testing.assert_close(subset.log_probs, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.mean(), log_odds) for x in (subset.log_probs, expected))
    )
    joint = np.outer([1, np.exp(0.5)], [1, np.exp(-1)]).ravel()
    assert_follows(
        sequence_codes(sequence_codes(subset.values, 2), 4), ordered_probabilities(joint, 2)
    )


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = torch.nn.GRUCell(3, 8), torch.nn.Linear(8, 3)

    def forward(self, hidden, tokens, index):
        hidden = self.cell(torch.eye(3)[tokens], hidden)
        return self.head(hidden), hidden

    def score(self, sequences):
        hidden, total = torch.zeros(len(sequences), 8), 0
        previous = torch.zeros(len(sequences), dtype=torch.int64)
        for tokens in sequences.T:
            logits, hidden = self(hidden, previous, None)
            gained = logits.log_softmax(-1).gather(-1, tokens[:, None])[:, 0]
            total = total + torch.where(previous == 2, (tokens == 2).log(), gained)
            previous = tokens
        return total


@pytest.mark.parametrize(
    "search", [tc.stochastic_beam_search, tc.beam_search, tc.ancestral_sampling]
)
@pytest.mark.sweep
def test_searches_drive_a_torch_model(search):
    model = Model()
    sample = search(5, model, torch.zeros(8), 4, end_token=2)
    expected = model.score(sample.values)
    torch.testing.assert_close(sample.log_probs, expected)
    parameters = list(model.parameters())
    torch.testing.assert_close(
        *(torch.autograd.grad(x.sum(), parameters) for x in (sample.log_probs, expected))
    )


def test_a_wide_beam_gives_the_exact_gradient():
    model = Model()
    subset = tc.stochastic_beam_search(20, model, torch.zeros(8), 3, end_token=2)
    everything = torch.tensor(list(itertools.product(range(3), repeat=3)))
    found = tc.estimators.unordered_set(subset, subset.values.sum(-1))
    expected = (model.score(everything).exp() * everything.sum(-1)).sum()
    assert subset.mask.sum() == 15
    torch.testing.assert_close(
        *(torch.autograd.grad(x, model.head.weight) for x in (found, expected))
    )
    mean = tc.estimators.average(tc.estimators.weights(subset), {"sum": subset.values.sum(-1)})
    torch.testing.assert_close(mean["sum"], expected)


def test_an_opaque_state_needs_reorder():
    class Cache:
        hidden = torch.zeros(4, 8)

    def step(cache, tokens, index):
        logits, cache.hidden = model(cache.hidden, tokens, index)
        return logits, cache

    def reorder(cache, parents):
        cache.hidden = cache.hidden[parents]
        return cache

    model = Model()
    subset = tc.stochastic_beam_search(4, step, Cache(), 5, end_token=2, reorder=reorder)
    torch.testing.assert_close(subset.log_probs, model.score(subset.values))
    with pytest.raises(TypeError, match="reorder="):
        tc.stochastic_beam_search(4, step, Cache(), 5)


@pytest.mark.parametrize(("scale", "shift"), [(1, 1e9), (1e-50, 0), (1e40, 0)])
def test_float64_costs_keep_their_differences(scale, shift):
    logits = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    subset = tc.without_replacement(3, logits=logits)
    tc.estimators.unordered_set(subset, subset.values.double() * scale + shift).backward()
    np.testing.assert_allclose(logits.grad / scale, [-1 / 3, 0, 1 / 3], atol=1e-6)


def test_a_list_of_costs_keeps_its_gradient_under_compile():
    @torch.compile(backend="eager")
    def surrogate(scale):
        support = tc.whole_support(logits=torch.zeros(3))
        return tc.estimators.exact(support, [scale * value for value in support.values])

    surrogate(scale := torch.tensor(2.0, requires_grad=True)).backward()
    assert scale.grad.item() == pytest.approx(1)


def test_errors():
    with pytest.raises(NotImplementedError, match="batch axes"):
        torch.func.grad(lambda x: tc.without_replacement(1, logits=x).log_probs.sum())(SLOPES)
    with pytest.raises(TypeError, match="biased"):
        tc.estimators.unordered_set(tc.with_replacement(2, logits=SLOPES), [1, 2])
    with pytest.raises(ValueError, match="NaN at step 1"):
        tc.stochastic_beam_search(
            2, lambda s, t, index: (torch.zeros(2, 3) / (1 - index), s), None, 3
        )


def test_input_is_read_as_in_the_core():
    subset = tc.without_replacement(1, logits=torch.tensor([[2**30, 2**30 + 40]] * 50))
    assert (subset.values == 1).all() and (subset.log_probs > -1e-9).all()
    assert tc.multinomial([0, 10**30], 1).tolist() == [1]
    assert tc.estimators.average(torch.tensor([0.5, 0.5]), [1.0, 3.0]) == 2
    with pytest.raises(TypeError, match="masked array"):
        tc.multinomial(np.ma.array([1, 2], mask=[0, 1]), 1)


@pytest.mark.sweep
def test_a_number_as_the_baseline_is_subtracted():
    logits = SLOPES.clone().requires_grad_()
    subset, costs = tc.without_replacement(2, logits=logits), torch.tensor([101.0, 98])
    gradients = [
        torch.autograd.grad(
            tc.estimators.priority(subset, f, baseline=b), logits, retain_graph=True
        )
        for f, b in [(costs, 100.0), (costs, torch.tensor(100)), (costs - 100, False)]
    ]
    np.testing.assert_allclose(gradients[:2], [gradients[2]] * 2, rtol=1e-5)
    assert tc.estimators.weights(tc.with_replacement(4, logits=logits)).tolist() == [0.25] * 4


def test_huge_integer_logits_keep_their_gaps():
    support = tc.whole_support(logits=torch.tensor([0, 0, 30]) + 2**60)
    np.testing.assert_allclose(support.log_probs, [-30, -30, 0], atol=1e-6)


def test_a_search_drops_dead_ends_and_stops_when_all_have_ended():
    maze = torch.tensor([[-np.inf, 1, 0.5, -np.inf], [-np.inf] * 4, [-np.inf] * 3 + [0], [0] * 4])
    bias, calls = torch.zeros(4, requires_grad=True), []

    def step(state, tokens, index):
        calls.append(index)
        return maze[tokens] + bias, state

    beam = tc.beam_search(2, step, None, 200, end_token=3)
    assert calls == [0, 1] and beam.mask.tolist() == [True, False]
    assert beam.values[0].tolist() == [2] + [3] * 199
    chance = 1 / (1 + np.exp(0.5))
    np.testing.assert_allclose(beam.log_probs.detach(), [np.log(chance), -np.inf], rtol=1e-6)
    (gradient,) = torch.autograd.grad(beam.log_probs[0], bias)
    np.testing.assert_allclose(gradient, [0, chance - 1, 1 - chance, 0], atol=1e-6)


@pytest.mark.long
def test_one_function_defines_an_estimator_for_both_libraries():
    printed = run_code("""
        import jax, jax.numpy as jnp, torch, jaxsample as js
        from jaxsample.estimators._evaluate import estimator

        @estimator(js.Draws, takes_baseline=True)
        def reinforce(draws, costs):
            "The score function estimator."
            return jnp.full_like(costs, 1 / len(costs)), costs / len(costs)

        import torch_compat as tc

        log_probs = torch.zeros(2, requires_grad=True)
        tc.estimators.reinforce(js.Draws(None, log_probs), [2, 6], baseline=1).backward()
        in_jax = jax.grad(lambda x: reinforce(js.Draws(None, x), costs=[2, 6], baseline=1))
        weights = js.estimators.weights(js.Draws(None, jnp.zeros(2)), "reinforce")
        print(log_probs.grad.tolist(), in_jax(jnp.zeros(2)).tolist(), weights.tolist())
    """)
    assert printed.strip() == "[0.5, 2.5] [0.5, 2.5] [0.5, 0.5]"


@pytest.mark.parametrize("library", [js.estimators, tc.estimators], ids=["jax", "torch"])
def test_the_estimators_take_their_documented_arguments(library):
    expected = {
        "unordered_set": "subset costs baseline check",
        "priority": "subset costs normalise baseline check",
        "sum_and_sample": "subset costs check",
        "leave_one_out": "draws costs",
        "exact": "sample costs check",
    }
    assert set(expected) == set(RULES) <= set(library.__all__)
    for name, arguments in expected.items():
        function = getattr(library, name)
        assert list(inspect.signature(function).parameters) == arguments.split()
        assert pickle.loads(pickle.dumps(function)) is function
    with pytest.raises(TypeError, match="baseline"):
        library.sum_and_sample(None, None, baseline=False)
