import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jaxsample._src.backend.uint32_ops import as_word
from jaxsample._src.numerics.variates import scale_fraction, standard_exponential

word = st.integers(0, 2**32 - 1)
ONES = 2**32 - 1


@given(word, word, word)
@example(ONES, ONES, ONES)
@example(0, 0, 1)
def test_scale_is_a_96_bit_product(high, low, bound):
    whole, middle, last = map(int, scale_fraction(as_word(high), as_word(low), bound))
    assert (whole << 64) + (middle << 32) + last == ((high << 32) + low) * bound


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
