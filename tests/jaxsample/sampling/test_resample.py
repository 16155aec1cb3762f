import jax
import numpy as np
import pytest

import jaxsample as js
from tests.support.oracles import normalise
from tests.support.stats import assert_follows

KEY = jax.random.key(0)
SCHEMES = ["systematic", "stratified", "residual", "multinomial"]
WEIGHTS = np.array([0, 3, 0.5, 0, 1, 5.5, 0])


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.sweep
def test_counts_are_unbiased(scheme):
    draws = js.resample(KEY, 3, weights=np.tile(WEIGHTS, (30_000, 1)), scheme=scheme)
    assert draws.shape == (30_000, 3)
    assert_follows(
        draws[np.arange(30_000), np.random.default_rng(0).integers(3, size=30_000)], WEIGHTS
    )


@pytest.mark.parametrize(
    ("scheme", "expected"), [("systematic", [1, 0, 0, 1]), ("stratified", [1, 1, 1, 1])]
)
def test_strata_share_their_offset_only_if_systematic(scheme, expected):
    draws = np.asarray(js.resample(KEY, 2, weights=np.ones((20_000, 4)), scheme=scheme))
    pairs = draws[:, 0] * 2 + draws[:, 1] - 2
    assert_follows(pairs, expected)


@pytest.mark.parametrize("kind", ["flat", "random", "one heavy"])
def test_systematic_counts_are_within_one_at_ten_million(kind):
    size, rng = 10**7, np.random.default_rng(0)
    weights = np.full(size, 0.1) if kind == "flat" else rng.random(size) * (rng.random(size) < 0.5)
    weights[7] *= 1e8 if kind == "one heavy" else 1
    weights = weights.astype(np.float32)
    counts = np.bincount(js.resample(KEY, size, weights=weights), minlength=size)
    assert abs(counts - size * normalise(weights)).max() < 1 - (kind == "flat") / 2
    assert not counts[weights == 0].any()


@pytest.mark.long
def test_float64_weights_are_not_rounded():
    weights = np.tile([1 + 0.99 * 2**-24, 3 + 2.01 * 2**-24], (16, 1))
    assert ((js.resample(KEY, 10**7, weights=weights) == 0).sum(1) >= 2_500_000).all()


@pytest.mark.parametrize(
    "weights", [[0.1, 0.2, 0.4], [0.1] * 7, [1, 0, 2, 4], [0, 1e-60], [3e38, 1, 2e38]]
)
@pytest.mark.sweep
def test_residual_gives_the_whole_part_for_certain(weights):
    draws = js.resample(KEY, 21, weights=np.tile(weights, (50, 1)), scheme="residual")
    counts = np.eye(len(weights))[draws].sum(1)
    assert (counts >= np.floor(21 * normalise(weights) + 1e-9)).all()
    assert not counts[:, np.equal(weights, 0)].any()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_bad_input(scheme):
    with pytest.raises(ValueError, match="NaN at index 1"):
        js.resample(KEY, 2, logits=[0, np.nan], scheme=scheme)
    assert (js.resample(KEY, 2, weights=[0, 0], scheme=scheme, check=False) == 2**31 - 1).all()
    with pytest.raises(ValueError, match="scheme"):
        js.resample(KEY, 2, weights=[1], scheme=scheme.upper())
