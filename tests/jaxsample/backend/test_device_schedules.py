import jax
import jax.numpy as jnp
import pytest

from jaxsample._src.backend.device_schedules import Job

SCHEDULES = {"sine": jnp.sin, "cosine": jnp.cos, "tanh": jnp.tanh}


@pytest.mark.parametrize(
    ("platform", "expected"), [("cpu", "sine"), ("cuda", "cosine"), ("tpu", "tanh")]
)
def test_each_platform_gets_only_its_own_schedule(platform, expected):
    job = Job(cpu="sine", cuda="cosine", default="tanh")
    for function in lambda x: job.run(x, **SCHEDULES), jax.vmap(job.batched(**SCHEDULES)):
        lowered = jax.jit(function).trace(jnp.ones(3)).lower(lowering_platforms=(platform,))
        assert [name for name in SCHEDULES if f"hlo.{name}" in lowered.as_text()] == [expected]
