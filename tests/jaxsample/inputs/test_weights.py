import fractions

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxsample as js
from tests.jaxsample.sampling.test_categorical import one_per_key
from tests.support.stats import assert_follows

KEY = jax.random.key(0)


METHODS = {
    "many draws": lambda count, **rows: js.categorical(KEY, **rows, sample_shape=count),
    "one draw a key": one_per_key,
    "table": lambda count, **rows: js.AliasTable.build(**rows).sample(KEY, count),
}


VALUES = [1, 0, 3, 8, 2, 5, 5, 0, 7, 4]
FORMS = {
    "list": VALUES,
    "fractions": [fractions.Fraction(value) for value in VALUES],
    "float64": np.array(VALUES, np.float64),
    "longdouble": np.array(VALUES, np.longdouble),
    "uint8": np.array(VALUES, np.uint8),
    "big-endian": np.array(VALUES, ">f4"),
    "strided": np.repeat(np.float32(VALUES[::-1]), 2)[::-2],
    "series": pd.Series(VALUES, index=range(10, 0, -1)),
    "nullable series": pd.Series(VALUES, dtype="Int64"),
    "jax int32": np.int32(VALUES),
    "bfloat16": np.array(VALUES, jnp.bfloat16),
}


@pytest.mark.parametrize("kind", ["weights", "logits"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sweep
def test_input_in_any_form_gives_the_same_draws(kind, form):
    for draw in METHODS.values():
        np.testing.assert_array_equal(
            draw(500, **{kind: FORMS[form]}), draw(500, **{kind: jnp.float32(VALUES)})
        )


def test_large_integer_logits_keep_their_differences():
    logits = jnp.array([2**30, 2**30 + 1, -(2**31)], jnp.int32)
    assert_follows(js.categorical(KEY, logits=logits, sample_shape=20_000), [1, np.e, 0])


def test_a_list_of_traced_values():
    assert jax.jit(lambda x: js.categorical(KEY, weights=[0, x, 0]))(2.0) == 1


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({}, TypeError, "exactly one"),
        ({"weights": [1], "logits": [1]}, TypeError, "exactly one"),
        ({"weights": 1.0}, ValueError, "last axis"),
        ({"weights": []}, ValueError, "last axis"),
        ({"weights": [1j]}, TypeError, "real numbers"),
        ({"logits": ["1"]}, TypeError, "real numbers"),
        ({"weights": np.ma.array([1, 2], mask=[0, 1])}, TypeError, "masked"),
        ({"weights": [1], "sample_shape": (-1,)}, ValueError, "sample_shape"),
        ({"weights": [1], "sample_shape": 2.0}, TypeError, "sample_shape"),
        ({"weights": [1], "sample_shape": (2**20, 2**20)}, ValueError, "limit"),
    ],
)
def test_bad_arguments(arguments, error, text):
    with pytest.raises(error, match=text):
        js.categorical(KEY, **arguments)
