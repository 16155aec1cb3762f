import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxsample as js
from jaxsample.streams import Integers, OneOf, Reals, Sequential, Shuffled, Uniform, Weighted
from tests.support.oracles import ordered_probabilities, sequence_codes
from tests.support.stats import assert_follows, assert_uniform

pytestmark = pytest.mark.usefixtures("quick_compiles")


class Backwards(js.streams.Stream):
    """A stream as a user would write it."""

    def at(self, prepared, position):
        return self._length.low - 1 - position.low


STREAMS = {
    "sequential": lambda key: Sequential(70, key=key),
    "shuffled": lambda key: Shuffled(key, 70),
    "chained": lambda key: Shuffled(key, 30, 70),
    "uniform": lambda key: Uniform(key, 1000, 70),
    "weighted": lambda key: Weighted(key, 70, weights=np.arange(99)),
    "distinct": lambda key: Weighted(key, 70, logits=np.arange(99) / 50, replace=False),
    "mixture": lambda key: js.streams.Mixture(key, [5, 90, 9], [1, 2, 3], 70),
    "balanced": lambda key: js.streams.Balanced(key, np.arange(70) ** 2 % 5),
    "a user's": lambda key: Backwards(key, 70),
}
each_stream = pytest.mark.parametrize("make", STREAMS.values(), ids=STREAMS)


def order(stream, epoch=0):
    return np.asarray(stream.batch(epoch, stream.length).indices)


def over_steps(stream, steps, batch_size, **options):
    def run(stream):
        return lax.map(lambda step: stream.batch(step, batch_size, **options), jnp.arange(steps))

    return jax.jit(run)(stream)


@each_stream
@pytest.mark.sweep
def test_the_order_does_not_depend_on_batches_or_ranks(make):
    stream = make(5)
    steps = stream.steps_per_epoch(8, num_replicas=3)
    batches = over_steps(stream, 2 * steps, 8, num_replicas=3)
    indices, mask = (np.swapaxes(part, 1, 2).reshape(2, -1) for part in batches[:2])
    for epoch in range(2):
        np.testing.assert_array_equal(indices[epoch], np.resize(order(stream, epoch), 72))
        np.testing.assert_array_equal(mask[epoch], np.arange(72) < 70)


@each_stream
@pytest.mark.sweep
def test_each_rank_can_compute_only_its_own_part(make):
    def own_part(stream):
        return stream.batch(3, 8, num_replicas=4, rank=lax.axis_index("x")).indices[None]

    mesh = Mesh(jax.devices("cpu")[:4], "x")
    parts = jax.jit(jax.shard_map(own_part, mesh=mesh, in_specs=P(), out_specs=P("x")))(make(5))
    np.testing.assert_array_equal(parts, make(5).batch(3, 8, num_replicas=4).indices)


@each_stream
@pytest.mark.sweep
def test_endless_runs_from_one_epoch_into_the_next(make):
    stream = make(5)
    batches = over_steps(stream, 2, 35, num_replicas=3, endless=True)
    assert batches.mask.all()
    np.testing.assert_array_equal(
        batches.indices.swapaxes(1, 2).ravel(), np.ravel([order(stream, e) for e in range(3)])
    )


@each_stream
@pytest.mark.sweep
def test_a_prepared_epoch_and_a_pickled_stream_give_the_same_order(make):
    stream = make(5)
    np.testing.assert_array_equal(order(stream.epoch(4)), order(stream, 4))
    np.testing.assert_array_equal(order(pickle.loads(pickle.dumps(stream))), order(stream))


@each_stream
@pytest.mark.sweep
def test_vmap_over_keys_is_a_loop_over_seeds(make):
    with jax.enable_x64():
        keys = jax.vmap(jax.random.key)(jnp.arange(2))
        mapped = jax.vmap(lambda key: make(key).batch(jnp.int64(0), 70).indices)(keys)
    np.testing.assert_array_equal(mapped, [order(make(seed)) for seed in range(2)], strict=True)


def test_evaluating_ten_items_on_four_ranks():
    indices, mask, *_ = Sequential(10).batch(0, 3, num_replicas=4)
    assert sorted(indices[mask].tolist()) == list(range(10))


def test_drop_last_moves_on_to_the_next_epoch():
    stream = Shuffled(0, 10)
    assert stream.steps_per_epoch(4, drop_last=True) == 2
    np.testing.assert_array_equal(stream.batch(2, 4, drop_last=True).indices, order(stream, 1)[:4])


def test_a_shuffle_of_65537_items():
    np.testing.assert_array_equal(np.sort(order(Shuffled(0, 65_537))), np.arange(65_537))


def test_a_chained_shuffle_sees_every_item_before_any_again():
    cycles = order(Shuffled(0, 4, 4 * 20_000)).reshape(-1, 4)
    assert_follows(sequence_codes(cycles, 4), ordered_probabilities(np.ones(4), 4))
    np.testing.assert_array_equal(cycles[0], order(Shuffled(0, 4)))


def test_seeds_and_epochs_give_unrelated_orders():
    places = [(1, 0), (0, 1), (5, 0), (2**32 + 5, 0), (2**64 + 5, 0), (-5, 0)]
    orders = [order(Shuffled(seed, 20_000), epoch) // 2000 for seed, epoch in places]
    for first in range(len(orders)):
        for second in range(first):
            assert_uniform(orders[first] * 10 + orders[second], 100)


def test_frequencies():
    assert_uniform(order(Uniform(0, 3 * 2**29, 50_000)) // 2**27, 12)
    assert_follows(order(Weighted(0, 50_000, weights=[1e-60, 0, 3e-60])), [1, 0, 3])
    distinct = Weighted(0, 2, weights=[1, 0, 2, 4], replace=False)
    pairs = jax.vmap(lambda epoch: distinct.batch(epoch, 2).indices)(jnp.arange(20_000))
    assert_follows(sequence_codes(pairs, 4), ordered_probabilities([1, 0, 2, 4], 2))


def test_positions_past_32_bits():
    stream = Uniform(0, 10**6, 10**11)
    far = stream.batch(2**22, 2**10).indices
    np.testing.assert_array_equal(far[:4], stream.batch(2**30, 4).indices)
    assert (far != stream.batch(0, 2**10).indices).mean() > 0.99


def test_another_size_does_not_compile_again(caplog):
    Shuffled(0, 10).batch(0, 5)
    with jax.log_compiles():
        Shuffled(1, 10**9).batch(7, 5)
    assert "Compiling" not in caplog.text


def test_settings():
    settings = {
        "digits": Integers(-1, 2, inclusive=True),
        "rows": Integers(0, 4, inclusive=False),
        "size": OneOf([128, 224]),
        "scale": Reals(0.5, 1.5),
    }
    drawn = over_steps(Shuffled(0, 100), 20_000, 7, settings=settings).settings
    assert_uniform((drawn["digits"] + 1) * 4 + drawn["rows"], 16)
    assert_uniform((drawn["size"] - 128) // 96, 2)
    assert_uniform(((drawn["scale"] - 0.5) * 10).astype(int), 10)
    alone = Shuffled(0, 100).batch(33, 7, settings={"scale": settings["scale"]})
    assert alone.settings["scale"] == drawn["scale"][33]


def test_reals_leave_out_their_upper_end():
    ones, zeros = jnp.uint32(2**32 - 1), jnp.uint32(0)
    assert (
        0.7
        <= float(Reals(0.7, 1.1).draw(zeros, zeros))
        < float(Reals(0.7, 1.1).draw(ones, ones))
        < 1.1
    )


def test_every_item_has_its_own_key():
    keys = over_steps(Sequential(50), 4, 25).keys
    assert len(np.unique(jax.random.key_data(keys).reshape(-1, 2), axis=0)) == 100


def test_traced_steps_and_ranks_out_of_range_are_masked():
    read = jax.jit(lambda step, rank: Sequential(99).batch(step, 2, num_replicas=2, rank=rank).mask)
    assert read(0, 1).all()
    assert not read(-1, 1).any()
    assert not read(0, 2).any()


def test_a_stream_is_frozen_and_keeps_its_own_weights():
    weights = np.float32([0, 1, 0])
    stream = Weighted(0, 1, weights=weights, replace=False)
    weights[:] = 1, 0, 0
    assert order(stream) == [1]
    with pytest.raises(AttributeError, match="frozen"):
        stream._seed = None


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: Shuffled(0, 0), "size must be"),
        (lambda: Shuffled(0, 2**44 + 1), "size must be"),
        (lambda: Uniform(0, 5, 2**62 + 1), "length must be"),
        (lambda: Shuffled(0, 2**31).batch(0, 1), "int32"),
        (lambda: Shuffled(0, 5).batch(0, 0), "batch_size"),
        (lambda: Shuffled(0, 5).batch(-1, 1), "step"),
        (lambda: Shuffled(0, 5).batch(0, 1, num_replicas=2, rank=2), "rank"),
        (lambda: Shuffled(0, 5).batch(0, 6, drop_last=True), "no step"),
        (lambda: Weighted(0, weights=[1, -1]), "negative at index 1"),
        (lambda: Weighted(0, weights=[1, 0], replace=False), "1 are drawable"),
        (lambda: Integers(3, 3, inclusive=False), "empty"),
        (lambda: Reals(1, 1), "float32"),
    ],
)
def test_bad_arguments(call, text):
    with pytest.raises(ValueError, match=text):
        call()


@pytest.mark.long
def test_a_batch_is_the_same_with_jit_disabled():
    stream = js.streams.Shuffled(0, 100)
    expected = stream.batch(13, 8, num_replicas=2, rank=1).indices
    with jax.disable_jit():
        np.testing.assert_array_equal(stream.batch(13, 8, num_replicas=2, rank=1).indices, expected)
