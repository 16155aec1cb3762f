import gc

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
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
