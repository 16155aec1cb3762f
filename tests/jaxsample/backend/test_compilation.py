import gc

import jax
import numpy as np
import pytest

import jaxsample as js
from jaxsample._src.backend import tuning
from jaxsample._src.backend.indexing import MAX_ITEMS, padded_size
from tests.support.compilations import compilations

KEY = jax.random.key(0)


@pytest.mark.usefixtures("quick_compiles")
def test_changing_shapes_keep_few_programs_and_evict_no_other_functions(monkeypatch):
    def programs():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    monkeypatch.setattr(tuning, "MAX_KEPT_PROGRAMS", 5)
    js.permutation(KEY, 7)
    before = programs()
    with compilations() as events:
        for count in range(1001, 1021):
            assert js.choice(KEY, 9, count).shape == (count,)
        js.permutation(KEY, 7)
    assert events.count("jit(_uniform_with_replacement)") == 20
    assert "jit(permutation_prefix)" not in events
    assert programs() - before <= 5


def test_padded_sizes_are_few_and_never_too_small_or_too_large():
    sizes = [*np.geomspace(1, MAX_ITEMS, 5000).astype(int).tolist(), MAX_ITEMS]
    padded = np.array([padded_size(size) for size in sizes])
    assert (padded >= sizes).all() and padded.max() == MAX_ITEMS and len(set(padded)) < 64
    assert (padded <= np.where(padded > tuning.MAX_DOUBLED_SIZE, 1.25, 2) * sizes).all()
