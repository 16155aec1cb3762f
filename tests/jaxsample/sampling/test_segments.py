import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from tests.support.stats import assert_follows

KEY = jax.random.key(0)
LENGTHS, WINDOW = [5, 0, 2, 7], 3


def window_chances(length, mode):
    """The chance of each start, counted from -WINDOW."""
    if mode == "inside":
        starts = list(range(length - WINDOW + 1))
    else:
        pairs = itertools.product(range(length), range(WINDOW))
        starts = [
            t - o if mode == "overhang" else min(length, t + 1 + o) - WINDOW for t, o in pairs
        ]
    return np.bincount(np.int64(starts) + WINDOW, minlength=10) / max(len(starts), 1)


@pytest.mark.parametrize("mode", ["overhang", "overhang_start", "inside"])
@pytest.mark.parametrize("weights", [None, [1, 1e300, 2, 3]])
@pytest.mark.sweep
def test_every_window_has_its_exact_chance(mode, weights):
    episode, start, stop, mask = js.sample_segments(
        KEY, LENGTHS, 60_000, WINDOW, mode=mode, weights=weights
    )
    by_length = np.maximum(np.subtract(LENGTHS, WINDOW - 1), 0) if mode == "inside" else LENGTHS
    chances = [
        w * window_chances(n, mode) for w, n in zip(weights or by_length, LENGTHS, strict=True)
    ]
    assert_follows(episode * 10 + start + WINDOW, chances)
    steps = start[:, None] + np.arange(WINDOW)
    np.testing.assert_array_equal(stop, start + WINDOW)
    np.testing.assert_array_equal(mask, (steps >= 0) & (steps < np.take(LENGTHS, episode)[:, None]))


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ([9] * 10, [1 / 2] * 6 + [7 / 4] * 4),
        ([9, 0, 1, 2, 3, 4, 5, 6, 0, 0, 0, 0], [1, 0] + [1 / 2] * 4 + [7 / 2] * 2),
        ([1, 2, 5], [1, 2, 5]),
    ],
)
@pytest.mark.sweep
def test_recency_buckets(lengths, expected):
    segments = js.sample_segments(
        KEY, jnp.array(lengths), 40_000, 2, buckets=(0.1, 0.1, 0.1, 0.7001)
    )
    assert_follows(segments.episode, expected)


def test_gathering():
    data = {"step": np.arange(14), "pair": np.arange(28.0).reshape(14, 2)}
    segments = js.sample_segments(KEY, LENGTHS, 50, WINDOW)
    windows = js.gather_segments(data, LENGTHS, segments, fill=-1)
    steps = (np.take([0, 5, 5, 7], segments.episode) + segments.start)[:, None] + np.arange(WINDOW)
    np.testing.assert_array_equal(windows["step"], np.where(segments.mask, steps, -1))
    np.testing.assert_array_equal(windows["pair"][..., 0], np.where(segments.mask, 2 * steps, -1))
    for stale in [5, 0, 2, 8], [5, 0, 2, 3], [5, 0, 9], [6, -1, 2, 7]:
        with pytest.raises(ValueError, match="do not belong together"):
            js.gather_segments(list(range(14)), stale, segments)
    with pytest.raises(ValueError, match="fill"):
        js.gather_segments(data, LENGTHS, segments, fill=np.nan)


def test_a_growing_list_does_not_compile_again(caplog):
    data = np.arange(3000)

    def draw_and_gather(count):
        segments = js.sample_segments(KEY, [3] * count, 4, 2)
        js.gather_segments(data, [3] * count, segments)
        js.gather_segments(data, [3] * count, segments, starts=3 * np.arange(count))

    draw_and_gather(1)
    with jax.log_compiles():
        draw_and_gather(999)
    assert "Compiling" not in caplog.text


def test_an_episode_past_the_end_of_a_list_is_an_error_even_if_its_window_is_empty():
    segments = js.sample_segments(KEY, [0, 3], 4, 2)
    with pytest.raises(ValueError, match="segments"):
        js.gather_segments(np.arange(3), [3], segments._replace(mask=np.zeros((4, 2), bool)))


@pytest.mark.parametrize(
    ("lengths", "options", "text"),
    [
        (np.zeros(0, int), {}, "no episode"),
        ([2, 1], {"mode": "inside"}, "no episode"),
        ([2, 0], {"weights": [0, 1]}, "no episode"),
        ([2, -1], {}, "got -1 at position 1"),
        ([2, 0], {"weights": [1, np.nan]}, "NaN at index 1"),
        ([2], {"buckets": [1, -1]}, "negative at index 1"),
        ([2], {"weights": [1, 1]}, "shape"),
        ([2], {"mode": "whole"}, "mode"),
    ],
)
def test_bad_input(lengths, options, text):
    with pytest.raises(ValueError, match=text):
        js.sample_segments(KEY, lengths, 4, WINDOW, **options)


def test_windows_from_a_ring_that_has_wrapped():
    lengths, starts = np.array([4, 0, 5, 3]), np.array([6, -9, 10, 3])
    ring = np.array([22, 23, 24, 30, 31, 32, 0, 1, 2, 3, 20, 21])  # 10 * episode + step
    segments = js.sample_segments(jax.random.key(0), lengths, 500, 4)
    windows = jax.jit(js.gather_segments)(ring, lengths, segments, starts=starts)
    expected = 10 * segments.episode[:, None] + segments.start[:, None] + np.arange(4)
    np.testing.assert_array_equal(windows, np.where(segments.mask, expected, 0))
    assert {21, 22} <= set(windows[segments.episode == 2].ravel().tolist())
    with pytest.raises(ValueError, match="do not belong together"):
        js.gather_segments(ring, lengths, segments, starts=starts + 2)
    with pytest.raises(ValueError, match="equally long"):
        js.gather_segments((ring, ring[1:]), lengths, segments, starts=starts)
