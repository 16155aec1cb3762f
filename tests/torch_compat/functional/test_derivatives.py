"""Every differentiable output in torch against a plain formula, at orders 1 to 3."""

import functools

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import torch_compat as tc

THETA = 0.25
SLOPES, OFFSETS = torch.tensor(np.random.default_rng(0).normal(size=(2, 3, 3)))
IS_FIRST = torch.arange(9).reshape(3, 3) == 0
STEPS = torch.tensor([0, 0, 1, 2]), torch.tensor([1, 2, 0, 2])


def logits_at(theta):
    return SLOPES * theta + OFFSETS * theta.cos()


def weights_at(theta):
    """The first is zero at THETA, which still moves its row's total."""
    return torch.where(IS_FIRST, theta - THETA, logits_at(theta).exp())


def plain(weights, *indices):
    return (weights[indices] / weights.sum(-1)[indices[0]]).log()


def rows(draw, kind):
    def case(theta):
        given = logits_at(theta) if kind == "logits" else weights_at(theta)
        sample = draw(**{kind: given})
        weights = given.exp() if kind == "logits" else given
        return sample.log_probs, plain(weights, torch.arange(3)[:, None], sample.values)

    return case


def sequences(search):
    def case(theta):
        logits = logits_at(theta)
        sample = search(2, lambda state, tokens, _: (logits[tokens], state), None, 2, end_token=2)
        first, second = sample.values.T
        rest = torch.where(first == 2, 0, plain(logits.exp(), first, second))
        return sample.log_probs, plain(logits.exp(), 0, first) + rest

    return case


def joint(theta):
    subset = tc.joint_without_replacement(2, logits=logits_at(theta))
    return subset.log_probs, plain(logits_at(theta).exp(), torch.arange(3), subset.values).sum(-1)


def bernoulli(theta):
    log_odds = weights_at(theta)[0]
    subset = tc.joint_without_replacement(2, bernoulli_logits=log_odds)
    return subset.log_probs, -(1 + ((1 - 2 * subset.values) * log_odds).exp()).log().sum(-1)


def chains(theta):
    weights, logits = weights_at(theta), logits_at(theta)
    dense = tc.MarkovChain.from_matrix(weights).log_prob(*STEPS)
    found = dense + tc.MarkovChain.from_logits(logits).log_prob(*STEPS)
    return found, plain(weights, *STEPS) + plain(logits.exp(), *STEPS)


def estimate(theta):
    logits, costs = logits_at(theta)[0], logits_at(theta)[1].sin()
    subset = tc.without_replacement(3, logits=logits)
    found = tc.estimators.unordered_set(subset, costs[subset.values], baseline=2.0)
    return found, (logits.softmax(-1) * costs).sum()


CASES = {
    "distinct logits": rows(functools.partial(tc.without_replacement, 2), "logits"),
    "distinct weights": rows(functools.partial(tc.without_replacement, 2), "weights"),
    "independent": rows(functools.partial(tc.with_replacement, 2), "weights"),
    "whole support": rows(tc.whole_support, "logits"),
    "stochastic beams": sequences(tc.stochastic_beam_search),
    "beams": sequences(tc.beam_search),
    "ancestral": sequences(tc.ancestral_sampling),
    "joint": joint,
    "bernoulli": bernoulli,
    "chains": chains,
    "estimate": estimate,
}


def orders_0_to_3(value, theta):
    results = [value.sin().sum()]
    for _ in range(3):
        results += torch.autograd.grad(results[-1], theta, create_graph=True)
    return torch.stack(results)


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep
def test_reverse_mode(name, recomputes):
    torch.manual_seed(0)
    theta = torch.tensor(THETA, dtype=torch.float64, requires_grad=True)
    pair = checkpoint(CASES[name], theta, use_reentrant=False) if recomputes else CASES[name](theta)
    np.testing.assert_allclose(
        *(orders_0_to_3(x, theta).detach() for x in pair), rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep
def test_forward_mode_alone_and_over_reverse(name):
    torch.manual_seed(0)
    theta = torch.tensor(THETA, dtype=torch.float64, requires_grad=True)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(theta, torch.ones_like(theta))
        orders = (orders_0_to_3(x, dual) for x in CASES[name](dual))
        tangents = [forward_ad.unpack_dual(x).tangent.detach() for x in orders]
    np.testing.assert_allclose(*tangents, rtol=1e-4, atol=1e-5)
