"""Streams that users write, with `index_at` or with `at`."""

import jax
import numpy as np
import pytest

from jaxsample.streams import Bucketed, Shuffled, Stream

pytestmark = pytest.mark.usefixtures("quick_compiles")


class Backwards(Stream):
    def __init__(self, size):
        super().__init__(0, size)
        self.size = size

    def prepare(self, epoch, key):
        return epoch.astype(np.int32)

    def index_at(self, epoch, position):
        return (epoch - position) % self.size  # which needs a signed position


class BackwardsIn64Bits(Stream):
    def __init__(self, size):
        super().__init__(0, size)
        self.size = size

    def prepare(self, epoch, key):
        return epoch

    def at(self, epoch, position):
        return (epoch + self.size - position.low) % self.size


class Doubled(Stream):
    def __init__(self, inner):
        super().__init__(7, 2 * inner.length)
        self.inner = inner

    def prepare(self, epoch, key):
        return self.inner.prepare(epoch, key)

    def index_at(self, prepared, position):
        return self.inner.index_at(prepared, position // 2)


@pytest.mark.parametrize("kind", [Backwards, BackwardsIn64Bits])
def test_either_method_gives_batches_ranks_and_epochs(kind):
    stream = kind(5)
    assert stream.batch(1, 5).indices.tolist() == [1, 0, 4, 3, 2]
    assert stream.epoch(2).batch(0, 2, num_replicas=2).indices.tolist() == [[2, 0], [1, 4]]
    endless = jax.jit(lambda stream, step: stream.batch(step, 4, endless=True))
    assert endless(stream, 1).indices.tolist() == [1, 1, 0, 4]


def test_a_stream_can_read_a_built_in_one():
    expected = np.repeat(Shuffled(7, 99).batch(1, 99).indices, 2)
    np.testing.assert_array_equal(Doubled(Shuffled(0, 99)).batch(1, 198).indices, expected)


def test_a_stream_that_could_not_work_is_refused():
    with pytest.raises(TypeError, match="Empty must define index_at"):
        type("Empty", (Stream,), {})(0, 5)
    with pytest.raises(ValueError, match="defines index_at must be between 1 and 2147483647"):
        Backwards(2**31)
    with pytest.raises(TypeError, match="would bypass its index_at"):
        type("Changed", (Shuffled,), {"index_at": Backwards.index_at})
    with pytest.raises(TypeError, match="static must be a tuple"):
        type("NoComma", (Backwards,), {"static": "size"})
    mixin = type("Mixin", (), {"index_at": Backwards.index_at})
    with pytest.raises(TypeError, match="would bypass its index_at"):
        type("Mixed", (mixin, Shuffled), {})


@pytest.mark.parametrize(
    ("wrong", "found"),
    [
        (lambda position: position / 2, "float32"),
        (lambda position: position > 2, "bool"),
        (lambda position: position[:, None], r"int32\[4, 1\]"),
        (lambda position: 3, r"int\b"),
        (lambda position: None, "NoneType"),
    ],
)
def test_what_is_not_an_index_for_each_position_is_refused(wrong, found):
    kind = type("Wrong", (Stream,), {"index_at": lambda self, prepared, position: wrong(position)})
    with pytest.raises(TypeError, match=f"Wrong.index_at must return integers.*got {found}"):
        kind(0, 10).batch(0, 4)


def test_a_wrapper_does_not_take_batch_numbers_for_items():
    with pytest.raises(TypeError, match="not its items"):
        Doubled(Bucketed(0, [2, 9], 10)).batch(0, 2)
