"""Exactness of the draws on the host, from the share of uniforms that leads to each item."""

import types

import numpy as np
import pytest
import torch

from tests.jaxsample.algorithms.test_exactness import CASES
from tests.support import oracles
from torch_compat._functional import host_draws

each_case = pytest.mark.parametrize(
    "case", ["flat", "nearly flat", "half zero", "zipf", "heavy head", "sixty decades"]
)


def giving(*uniforms):
    """A generator that returns these arrays in turn."""
    remaining = iter(uniforms)
    return types.SimpleNamespace(random=lambda shape: next(remaining).reshape(shape))


def first_uniform(draw, targets):
    """The least multiple of 2**-53 at which the rising function `draw` reaches each target."""
    below = np.zeros(len(targets), np.int64)
    for bit in reversed(range(53)):
        trial = below | 1 << bit
        below = np.where(draw(trial / 2**53) < targets, trial, below)
    return (below + (draw(below / 2**53) < targets)) / 2**53


def interval(draw, targets):
    start = first_uniform(draw, targets)
    return start, first_uniform(draw, targets + 1) - start


def some_items(case):
    """The weights, and their ends, their extremes and a few of their other items."""
    weights = np.asarray(CASES[case]["weights"])
    others = np.random.default_rng(0).integers(len(weights), size=8)
    return weights, np.r_[0, len(weights) - 1, weights.argmax(), weights.argmin(), others]


@each_case
def test_a_search_of_the_whole_row(case):
    weights, items = some_items(case)
    row = torch.tensor(weights).double()
    _, share = interval(lambda u: host_draws._search(row, giving(u), len(u)).numpy(), items)
    oracles.assert_exact(share, oracles.normalise(weights)[items])


@each_case
@pytest.mark.sweep
def test_a_search_for_a_block_and_then_within_it(case):
    weights, items = some_items(case)
    rows = torch.tensor(weights).repeat(len(items), 1)
    width = host_draws._block_width(*rows.shape, count=1)

    def draw(for_block, for_item):
        return host_draws._search_blocks(rows, giving(for_block, for_item), 1).numpy()[:, 0]

    start, block_share = interval(lambda u: draw(u, 0 * u) // width, items // width)
    _, item_share = interval(lambda u: draw(start.clip(max=1 - 2.0**-53), u), items)
    oracles.assert_exact(block_share * item_share, oracles.normalise(weights)[items])
