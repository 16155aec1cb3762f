import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxsample._src.numerics.uint64 import from_int, to_int
from jaxsample.streams import Balanced, BalancedBatches, Bucketed, Mixture
from jaxsample.streams._mixture import _place_in_run
from tests.support.stats import assert_follows, assert_uniform

pytestmark = pytest.mark.usefixtures("quick_compiles")


def run(stream, count):
    return np.asarray(stream.batch(0, count, endless=True).indices)


def assert_no_early_repeat(items, members):
    cycles = items[: len(items) - len(items) % len(members)].reshape(-1, len(members))
    np.testing.assert_array_equal(np.sort(cycles), np.broadcast_to(members, cycles.shape))
    assert len(np.unique(cycles, axis=0)) > 1


@pytest.mark.parametrize("proportions", [[1, 1, 0, 0, 0], [0.5, 0.3, 0, 0.19, 0.01], [1e-60] * 5])
@pytest.mark.sweep
def test_a_mixture_holds_its_proportions_in_every_stretch(proportions):
    sizes = [7, 300, 3, 65, 20]
    starts, indices = np.cumsum([0, *sizes]), run(Mixture(0, sizes, proportions, 1001), 20_000)
    sources = np.searchsorted(starts, indices, "right") - 1
    for source, share in enumerate(np.divide(proportions, sum(proportions))):
        lead = np.cumsum(sources == source) - share * np.arange(1, 20_001)
        assert np.ptp(lead) <= 6 * (share > 0)
        if share:
            assert_no_early_repeat(
                indices[sources == source], np.arange(*starts[source : source + 2])
            )


def test_no_rank_is_locked_to_one_source():
    assert_uniform(run(Mixture(0, [1, 1], [1, 1]), 20_000)[::2], 2)


def test_a_mixture_seeks_far_ahead():
    indices = Mixture(0, [10, 10**9], [1, 3], 10**12).batch(2**31, 400).indices
    assert (indices < 10).sum() == 100


@pytest.mark.parametrize("temperature", [1, 2, np.inf])
def test_class_balance(temperature):
    labels = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [400, 100, 4]))
    indices = run(Balanced(0, labels, temperature=temperature), 20_000)
    assert_follows(labels[indices], np.bincount(labels) ** (1 / temperature))
    for label in range(3):
        assert_no_early_repeat(indices[labels[indices] == label], np.flatnonzero(labels == label))


@pytest.mark.parametrize(
    "labels",
    [
        list("baab"),
        [None, (1, 2), (1, 2), None],
        pd.Series(list("xyyx"), index=[3, 2, 1, 0], dtype="category"),
        np.array([1, "1", "1", 1], object),
    ],
)
def test_labels_of_any_hashable_kind(labels):
    expected = run(Balanced(0, list(jnp.array([0, 1, 1, 0]))), 40)
    np.testing.assert_array_equal(run(Balanced(0, labels), 40), expected)


@pytest.mark.long
def test_batches_of_a_few_items_from_each_of_several_classes():
    labels = np.arange(95) % 10
    batches = run(BalancedBatches(0, labels, 4, 3), 3000)
    classes = labels[batches].reshape(3000, 4, 3)
    assert (classes == classes[..., :1]).all()
    assert (np.diff(np.sort(batches)) > 0).all()
    assert (np.diff(np.sort(classes[..., 0])) > 0).all()
    np.testing.assert_array_equal(np.bincount(classes.ravel()), 3600)
    assert len(np.unique(np.sort(classes[..., 0]), axis=0)) > 200
    for label in 0, 9:
        assert_no_early_repeat(batches[labels[batches] == label], np.flatnonzero(labels == label))


@pytest.mark.parametrize("world", [None, 3, 7])
@pytest.mark.sweep
def test_buckets_hold_each_item_once_within_the_budget(world):
    lengths = np.random.default_rng(0).lognormal(4, 1, 3000).astype(int).clip(max=2000)
    stream = Bucketed(0, lengths, 2000, num_buckets=6)
    steps = stream.steps_per_epoch(1, world or 1)
    batches = jax.lax.map(lambda step: stream.take(step, num_replicas=world), jnp.arange(2 * steps))
    indices, mask, buckets = jax.device_get(batches)
    sizes, widths = np.moveaxis(np.array(stream.shapes)[buckets], -1, 0)
    assert len(stream.shapes) == 6 and (sizes * widths <= 2000).all()
    assert mask.any(-1).all() and (mask.sum(-1) <= sizes).all()
    assert (lengths[indices] <= widths[..., None]).all()
    first, second = (indices[epoch][mask[epoch]] for epoch in (slice(steps), slice(steps, None)))
    np.testing.assert_array_equal(np.sort([first, second]), [np.arange(3000)] * 2)
    assert (first != second).mean() > 0.9


def test_boundaries_waste_the_fewest_tokens():
    lengths = np.repeat([1, 2, 10, 11, 50], [5, 1, 1, 9, 1])
    assert [width for _, width in Bucketed(0, lengths, 50, num_buckets=3).shapes] == [2, 11, 50]
    assert Bucketed(0, np.arange(5000), 9999, num_buckets=1, max_batch_size=1).shapes == (
        (1, 4999),
    )


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: Mixture(0, [1, 0], [1, 1]), "source 1 is empty"),
        (lambda: Mixture(0, [1, 1], [1, -1]), "negative at index 1"),
        (lambda: Mixture(0, [1, 1], [1]), "2 proportions"),
        (lambda: Balanced(0, [0, np.nan]), "missing at index 1"),
        (lambda: Balanced(0, pd.Series([0, None], dtype="Int64")), "missing at index 1"),
        (lambda: Balanced(0, np.eye(2)), "vector"),
        (lambda: Balanced(0, [0], temperature=0.5), "temperature"),
        (lambda: BalancedBatches(0, [0, 1], 3, 1), "classes_per_batch"),
        (lambda: Bucketed(0, [3, 11], 10), "item 1 has length 11"),
    ],
)
def test_bad_arguments(call, text):
    with pytest.raises(ValueError, match=text):
        call()


@settings(max_examples=100)
@given(st.integers(0, 2**64 - 1), st.integers(0, 63).flatmap(lambda n: st.integers(1, 2**n)))
@example(2**64 - 1, 1)
@example(2**64 - 1, 2**63)
def test_a_place_in_a_run_needs_no_division(fraction, share):
    place, last = jax.jit(_place_in_run)(*map(from_int, (fraction, share, (2**64 - 1) // share)))
    assert to_int(place) == fraction // share
    assert to_int(last) == fraction // share + (2**64 - 1 - fraction) // share


@pytest.mark.long
def test_classes_meet_as_many_others_as_in_independent_batches():
    labels = np.arange(12_936) % 751
    stream = BalancedBatches(0, labels, 16, 4)
    classes = labels[run(stream, 3 * stream.length)][:, ::4]
    have_met = np.zeros((751, 751), bool)
    have_met[classes[:, :, None], classes[:, None, :]] = True
    others = have_met.sum(1) - 1
    assert others.mean() > 165 and others.min() > 130  # 171 if independent, and 30 in one order


@pytest.mark.parametrize(("size", "group"), [(17, 4), (5, 4), (7, 7), (9, 6), (3, 5), (67, 12)])
@pytest.mark.long
def test_items_regroup_and_still_come_once_a_cycle(size, group):
    batches = run(BalancedBatches(0, np.zeros(size), 1, group), 40 * size)
    np.testing.assert_array_equal(
        np.sort(batches.reshape(-1, size)), [np.arange(size)] * 40 * group
    )
    assert {len(set(batch)) for batch in batches.tolist()} == {min(size, group)}
    if size == 17:  # in one order, an item would meet only the 6 around it in four cycles
        met = [
            len(set(batches[:size][(batches[:size] == x).any(1)].ravel())) - 1 for x in range(size)
        ]
        assert np.mean(met) > 8


@pytest.mark.long
def test_the_numbers_of_batches_cannot_be_taken_for_items():
    stream = Bucketed(0, [2, 9, 3, 10, 3], 10, num_buckets=2)
    for reader in stream, stream.epoch(1):
        with pytest.raises(TypeError, match=r"not its items.*take\(step\).*batch_numbers"):
            reader.batch(0, 1)
    with pytest.raises(ValueError, match="one whole batch a step"):
        stream.steps_per_epoch(8)
    numbers = stream.batch_numbers().batch(0, 3).indices.tolist()
    assert sorted(numbers) == [0, 1, 2]
    assert [int(stream.take(step).bucket) for step in range(3)] == [min(n, 1) for n in numbers]
