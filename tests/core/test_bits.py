import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jaxsample._src.backend.word_ops import _mulhi_by_halves, as_word, mulhi
from jaxsample._src.numerics.philox import _philox, philox, seed_of
from jaxsample._src.numerics.variates import scale_fraction, standard_exponential

word = st.integers(0, 2**32 - 1)
ONES = 2**32 - 1


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [  # the known-answer vectors of Random123
        ((0, 0), (0, 0, 0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ((ONES,) * 2, (ONES,) * 4, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            (0xA4093822, 0x299F31D0),
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_philox_gives_the_published_words(key, counter, expected):
    for form in philox, _philox:  # the CPU's form, and that of other devices
        assert tuple(map(int, jax.jit(form)(*np.uint32(key + counter)))) == expected


@given(word, word, word)
@example(ONES, ONES, ONES)
@example(0, 0, 1)
def test_scale_is_a_96_bit_product(high, low, bound):
    whole, middle, last = map(int, scale_fraction(as_word(high), as_word(low), bound))
    assert (whole << 64) + (middle << 32) + last == ((high << 32) + low) * bound


@given(word, word)
@example(ONES, ONES)
def test_both_lowerings_of_mulhi(a, b):
    words = np.uint32([a, b])
    assert int(mulhi(*words)) == a * b >> 32
    assert int(jax.jit(_mulhi_by_halves)(*words)[0]) == a * b >> 32


def test_exponential_is_precise_in_both_tails():
    tails = np.geomspace(1, 2.0**63 - 2048, 5000).astype(np.uint64) | np.uint64(1)
    high, low = (tails >> 32).astype(np.uint32), tails.astype(np.uint32)
    exponential = jax.jit(standard_exponential)
    np.testing.assert_allclose(exponential(high, low), -np.log1p(tails / -(2.0**64)), rtol=1e-6)
    np.testing.assert_allclose(exponential(high + 2**31, low), -np.log(tails / 2.0**64), rtol=1e-6)


@pytest.mark.parametrize("high", [0, 2**31, ONES])
@pytest.mark.parametrize("low", [0, ONES])
def test_exponential_is_positive_and_finite_on_edge_words(high, low):
    assert 0 < standard_exponential(as_word(high), as_word(low)) < np.inf


def test_every_word_of_a_long_key_matters():
    keys = np.vstack([np.zeros(4), np.eye(4)]).astype(np.uint32)
    assert len({tuple(map(int, seed_of(key))) for key in keys}) == 5
