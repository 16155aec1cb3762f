import jax
import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from jaxsample._src.backend.uint32_ops import _mulhi_by_halves, mulhi

word = st.integers(0, 2**32 - 1)
ONES = 2**32 - 1


@given(word, word)
@example(ONES, ONES)
def test_both_lowerings_of_mulhi(a, b):
    words = np.uint32([a, b])
    assert int(mulhi(*words)) == a * b >> 32
    assert int(jax.jit(_mulhi_by_halves)(*words)[0]) == a * b >> 32
