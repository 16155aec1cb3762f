import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxsample as js
from jaxsample._src.algorithms.sum_tree_draws import find_owner
from jaxsample._src.numerics import uint64
from tests.jaxsample.checks.test_checks import BAD_WEIGHTS, TRACED_ERRORS
from tests.support import oracles
from tests.support.stats import assert_follows

KEY = jax.random.key(0)
rng = np.random.default_rng(0)
WEIGHTS = rng.random(70) * (rng.random(70) < 0.7)


@pytest.mark.parametrize("stratified", [False, True])
@pytest.mark.parametrize("alpha", [0, 0.6, 1])
@pytest.mark.sweep
def test_frequencies(stratified, alpha):
    tree = js.SumTree.empty(70, alpha=alpha).update(np.arange(70), WEIGHTS)
    draws = jax.vmap(lambda key: tree.sample(key, 2, stratified=stratified))(
        jax.random.split(KEY, 40_000)
    )
    assert_follows(draws[np.arange(40_000), np.arange(40_000) % 2], WEIGHTS**alpha * (WEIGHTS > 0))


def test_many_draws_at_once():
    assert_follows(js.SumTree.build(weights=WEIGHTS * 1e-300).sample(KEY, 80_000), WEIGHTS)
    with pytest.raises(ValueError, match="all zero"):
        js.SumTree.empty(70).sample(KEY, 80_000)


def test_an_index_out_of_range_spoils_only_its_own_importance_weight():
    weights = js.SumTree.build(weights=[1, 4]).importance_weights([0, 2, 1], 0.5)
    np.testing.assert_allclose(weights, [1, np.nan, 0.5], rtol=1e-6)


def test_stratified_counts_are_close():
    counts = np.bincount(
        js.SumTree.build(weights=WEIGHTS).sample(KEY, 5000, stratified=True), minlength=70
    )
    assert abs(counts - 5000 * oracles.normalise(WEIGHTS)).max() < 2


@pytest.mark.parametrize(
    "weights",
    [
        np.float32([3e38, 0, 3e38, 3e38]),
        np.float32([1e-40, 1e-40, 2e-40, 0]),
        np.array([2**32, 2**62, 3 * 10**9, 0]),
        np.array([1e-300, 3e-300, 0, 1e-308]),
        np.float32(10 ** rng.uniform(-20, 0, 500)),
    ],
)
@pytest.mark.parametrize("alpha", [0.6, 1])
@pytest.mark.sweep
def test_implied_probabilities(weights, alpha):
    tree, true = (
        js.SumTree.build(weights=weights, alpha=alpha),
        oracles.normalise(np.float64(weights) ** alpha),
    )
    items = np.arange(len(weights))
    oracles.assert_exact(np.exp(np.float64(tree.log_prob(items))), true)

    descend = jax.jit(lambda point: find_owner(tree._layers.sums, point, uint64.from_int(2**62)))
    ends = np.zeros(len(items), np.uint64)  # how many points lead to each item or one before it
    for bit in reversed(range(63)):
        trial = ends + np.uint64(1 << bit)
        inside = np.asarray(descend(uint64.from_ints(trial - np.uint64(1)))) <= items
        ends = np.where(inside & (trial <= 2**62), trial, ends)
    oracles.assert_exact(np.diff(ends, prepend=np.uint64(0)) / 2.0**62, true)


def test_light_items_survive_a_heavy_one():
    tree = js.SumTree.build(weights=[1e-200, 3e-200, 0]).update(2, 1e200).update(2, 0)
    assert_follows(tree.sample(KEY, 20_000), [1, 3, 0])


def test_no_drift_as_priorities_fall():
    indices = rng.integers(1000, size=(10_000, 8))
    values = np.float32(rng.random((10_000, 8)) * np.geomspace(1, 1e-5, 10_000)[:, None])
    start = js.SumTree.build(weights=np.ones(1000))
    tree, _ = lax.scan(lambda tree, update: (tree.update(*update), None), start, (indices, values))
    weights = np.ones(1000, np.float32)
    for index, value in zip(indices.ravel(), values.ravel(), strict=True):
        weights[index] = value
    np.testing.assert_allclose(tree.total, weights.sum(dtype=np.float64), rtol=1e-6)
    jax.tree.map(np.testing.assert_array_equal, tree, js.SumTree.build(weights=weights))


def test_the_last_of_a_repeated_index_wins():
    assert js.SumTree.empty(3).update([1, 1, 2, 1], [5, 9, 1, 2]).total == 3
    assert js.SumTree.empty(3).update([0, 1], 4).update([], []).total == 8


def test_importance_weights():
    tree = js.SumTree.build(weights=[1, 4, 16, 1e-3], alpha=0.5)
    np.testing.assert_allclose(
        tree.importance_weights([2, 0, 1], 0.5), [0.5, 1, 0.5**0.5], rtol=1e-6
    )


def test_an_item_that_was_zeroed_has_no_importance():
    assert js.SumTree.build(weights=[1, 0, 2]).importance_weights(
        [0, 1, 2], 1
    ).tolist() == pytest.approx([1, 0, 0.5])


def test_drawing_from_an_empty_tree():
    tree = js.SumTree.empty(9)
    with pytest.raises(ValueError, match="all zero"):
        tree.sample(KEY)
    assert tree.total == 0 and tree.sample(KEY, check=False) == 2**31 - 1


@pytest.mark.parametrize(("row", "cause"), BAD_WEIGHTS[:-1])
def test_a_bad_priority_leaves_the_tree_intact(row, cause):
    tree = js.SumTree.build(weights=[1, 2, 3])
    for dtype in np.float32, np.float64:
        with pytest.raises(ValueError, match=f"{cause} at index 1"):
            tree.update([0, 1, 2], np.array(row, dtype))
    with pytest.raises(TRACED_ERRORS, match=cause):
        jax.jit(lambda row: tree.update(jnp.arange(3), row).total)(
            np.float32(row)
        ).block_until_ready()
    assert tree.total == 6
    assert tree.update([0, 1, 2], row, check=False).sample(KEY, check=False) == 2**31 - 1


@pytest.mark.parametrize("index", [-1, 3, 2**32])
def test_an_update_out_of_range(index):
    with pytest.raises(ValueError, match=f"index is out of range: got {index}"):
        js.SumTree.empty(3).update([index], [1])
    unchecked = js.SumTree.empty(3).update([index, 0, 2], 1, check=False)
    assert unchecked.sample(KEY, check=False) == 2**31 - 1


def test_a_tree_that_was_marked_bad_takes_new_values():
    tree = js.SumTree.build(weights=[1, 1, 5]).update([0, 1], [np.nan, 1], check=False)
    assert np.isnan([tree.total, tree.max, tree.get(1)]).all()
    assert np.isnan(tree.update([0], 1).total)
    mended = tree.update([0, 1], [1000, 0.001])
    jax.tree.map(np.testing.assert_array_equal, mended, js.SumTree.build(weights=[1000, 0.001, 5]))


@pytest.mark.parametrize("size", [5, 1025, 40_000])
@pytest.mark.sweep
def test_priorities_and_their_extremes_follow_masked_updates(size):
    @jax.jit
    def update(tree, indices, values, where):
        tree = tree.update(indices, values, where=where)
        return tree, tree.max, tree.importance_weights(tree.sample(KEY, 4), 0.4, "buffer")

    weights = np.float32(rng.random(size) + 1)
    tree = js.SumTree.build(weights=weights, alpha=0.6)
    for turn in range(30):
        indices = np.r_[
            rng.integers(size, size=6), weights.argmax(), np.where(weights, weights, 9).argmin()
        ]
        values = np.float32(rng.lognormal(0, 3, 8) * (np.arange(8) != turn % 8))
        where = rng.random(8) < 0.7
        for index, value in zip(indices[where], values[where], strict=True):
            weights[index] = value
        indices, values = np.where(where, indices, -1), np.where(where, values, np.nan)
        tree, largest, corrections = update(tree, indices, values, where)
        assert largest == weights.max()
        expected = (weights[weights > 0].min() / weights[tree.sample(KEY, 4)]) ** (0.6 * 0.4)
        np.testing.assert_allclose(corrections, expected, rtol=1e-5)
    np.testing.assert_array_equal(tree.get(np.arange(size)), weights)
    jax.tree.map(np.testing.assert_array_equal, tree, js.SumTree.build(weights=weights, alpha=0.6))


def test_a_masked_repeat_does_not_win():
    tree = js.SumTree.empty(3).update([2, 2, 2], [1, 5, 9], where=[True, True, False])
    assert tree.get([0, 2]).tolist() == [0, 5] and np.isnan(tree.get([-1, 3])).all()
    assert js.SumTree.empty(3).max == 0
    with pytest.raises(ValueError, match="negative at index 1"):
        tree.update([0, 1], [-1, -2], where=[False, True])


def test_the_buffer_scales_importance_weights_at_any_depth():
    tree = js.SumTree.build(weights=[1e-300, 0, 4e-300, 16e-300])
    np.testing.assert_allclose(
        tree.importance_weights([3, 2], 0.5, "buffer"), [0.25, 0.5], rtol=1e-4
    )
    with pytest.raises(ValueError, match="buffer"):
        tree.importance_weights([3], 0.5, "tree")


def test_a_batch_of_trees_is_read_only_under_vmap():
    trees = jax.vmap(lambda w: js.SumTree.build(weights=w))(jnp.arange(40.0).reshape(2, 20))
    assert jax.vmap(lambda tree: tree.get(5))(trees).tolist() == [5, 25]
    assert trees.max.tolist() == [19, 39]
    with pytest.raises(ValueError, match="batch of trees"):
        trees.get(5)
