import gc

import hypothesis
import jax
import pytest

from jaxsample._src.backend import device_schedules
from tests.support.programs import ROOT

jax.config.update("jax_num_cpu_devices", 4)
# Workers and later runs share compiled code. A program that has changed gets a new entry.
jax.config.update("jax_compilation_cache_dir", str(ROOT / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
# With a cache, checks would raise in another way than by default. That way has its own test.
device_schedules.CACHEABLE_ERROR.schedule_names["cpu"] = "host_callback"
gc.set_threshold(100_000)  # tracing makes many objects, and little garbage

hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="module")
def quick_compiles():
    """Skip LLVM's optimisations, for tests of tracing, partitioning and integer logic."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()  # so that no other test runs on unoptimised code


@pytest.hookimpl(tryfirst=True)  # before `-m` selects tests
def pytest_collection_modifyitems(items):
    """Mark every case of a sweep as long, except the first."""
    started = set()
    for item in items:
        if item.get_closest_marker("sweep"):
            if item.function in started:
                item.add_marker("long")
            started.add(item.function)
