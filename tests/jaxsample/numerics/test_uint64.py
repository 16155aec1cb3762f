import jax
import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxsample._src.numerics import uint64

wide = st.integers(0, 64).flatmap(lambda bits: st.integers(0, 2**bits - 1))
TOP = 2**64 - 1


@jax.jit
def operations(a, b):
    results = uint64.add(a, b), uint64.subtract(a, b), uint64.multiply_high(a, b)
    parts = uint64._long_division(*a, *b)  # which a TPU runs
    divisions = *uint64.divide(a, b), uint64.Wide(*parts[:2]), uint64.Wide(*parts[2:])
    return (*results, uint64.multiply_by_word(a, b.low), *divisions), uint64.less(a, b)


@settings(max_examples=300)
@given(wide, wide.filter(bool))
@example(TOP, TOP)
@example(TOP, 1)
@example(TOP, 2**32)
def test_arithmetic_agrees_with_python(a, b):
    results, less = operations(uint64.from_int(a), uint64.from_int(b))
    expected = a + b, a - b, a * b >> 64, a * (b % 2**32), *divmod(a, b) * 2
    assert [uint64.to_int(result) for result in results] == [value % 2**64 for value in expected]
    assert less == (a < b)


@jax.jit
def reciprocals(value):
    return uint64.reciprocal(value), uint64.Wide(*uint64._reciprocal_by_bits(*value))


@settings(max_examples=300)
@given(st.integers(2**31, 2**32 - 1), st.integers(0, 2**32 - 1))
@example(2**31, 0)
@example(2**31, 1)
@example(2**31, 2**32 - 1)
@example(2**32 - 1, 0)
@example(2**32 - 1, 2**32 - 1)
def test_both_reciprocals_agree_with_python(high, low):
    value = high << 32 | low
    results = reciprocals(uint64.from_int(value))
    assert [uint64.to_int(result) for result in results] == [(2**127 - 1) // value] * 2


def test_both_reciprocals_take_a_batch():
    values = [2**63, 2**63 + 12_345, TOP]
    expected = uint64.from_ints([(2**127 - 1) // value for value in values])
    np.testing.assert_array_equal(reciprocals(uint64.from_ints(values)), [expected] * 2)


def test_division_of_unlike_elements():
    values, divisors = np.uint32([0, 7, 2**32 - 1, 5]), np.uint32([3, 2**31, 1, 5])
    quotient, rest = uint64.divide(uint64.from_word(values), uint64.from_word(divisors))
    np.testing.assert_array_equal((quotient.low, rest.low), divmod(values, divisors))
    _, quotient, _, rest = uint64._long_division(
        *uint64.from_word(values), *uint64.from_word(divisors)
    )
    np.testing.assert_array_equal((quotient, rest), divmod(values, divisors))
