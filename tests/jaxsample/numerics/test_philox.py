import jax
import numpy as np
import pytest

from jaxsample._src.numerics.philox import _philox, philox, seed_of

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


def test_every_word_of_a_long_key_matters():
    keys = np.vstack([np.zeros(4), np.eye(4)]).astype(np.uint32)
    assert len({tuple(map(int, seed_of(key))) for key in keys}) == 5
