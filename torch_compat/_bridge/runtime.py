"""Running JAX inside a torch process without starting JAX's own backends.

Once those backends have started, every `fork` warns and JAX takes memory on every GPU. This module
creates private XLA clients instead, which do neither. The API for that is only semi-public, so no
other module uses it.
"""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax

from jaxsample import checks

try:
    from jax.experimental.topologies import get_topology_desc
    from jax.extend.backend import get_backend
    from jaxlib import _jax, xla_client

    _dlpack_to_buffer = _jax.dlpack_managed_tensor_to_buffer
    _backend_starts = get_backend.cache_info
except (AttributeError, ImportError) as error:
    raise ImportError(
        f"torch_compat does not work with JAX {jax.__version__}, which has moved something that it "
        f"needs ({error}). Upgrade jaxsample, or install an earlier JAX."
    ) from error

if TYPE_CHECKING:  # this module is also tested where torch is not installed
    import torch

_forked_after_jax_ran = False


def can_compute() -> bool:
    """Whether JAX can run in this process.

    A forked child does not inherit XLA's threads, so XLA would hang if JAX ran before the fork.
    """
    return not _forked_after_jax_ran


def private_device(gpu: int | None = None) -> jax.Device:
    """A private client's device for the GPU with this index.

    It is the CPU if `gpu` is None, or if JAX cannot use that GPU.
    """
    if _forked_after_jax_ran:
        raise RuntimeError(
            "torch_compat cannot compute in a process that was forked after JAX had run, as XLA "
            "would hang. Sample in the main process, or start workers with 'spawn' or "
            "'forkserver'. Only multinomial, transition and SequentialSampler work here."
        )
    return _start_cpu() if gpu is None else _start_gpus().get(gpu) or _start_cpu()


def on_private_cpu() -> contextlib.AbstractContextManager[None]:
    """A context in which JAX computes on the private CPU client."""
    return on_device(private_device())


@contextlib.contextmanager
def on_device(device: jax.Device) -> Iterator[None]:
    """A context in which JAX computes on `device`, with jaxsample's checks turned on.

    Without the checks, a bad row would give an out-of-range index, which torch code cannot use.
    """
    with jax.default_device(device), checks(True):
        yield


def import_dlpack(tensor: "torch.Tensor", device: jax.Device) -> jax.Array:
    """A JAX array that shares the memory of `tensor`, which must already be on `device`.

    This is `jax.dlpack.from_dlpack` for a device of a private client.
    """
    # torch is given JAX's CUDA stream, and makes it wait for the work pending on torch's stream.
    stream = None if device.platform == "cpu" else device.get_stream_for_external_ready_events()
    return _dlpack_to_buffer(tensor.__dlpack__(stream=stream), device, stream, None)


@functools.cache
def _start_cpu() -> jax.Device:
    client: Any = xla_client.make_cpu_client(num_devices=1)  # jaxlib's annotation does not resolve
    return client.local_devices()[0]


@functools.cache
def _start_gpus() -> dict[int, jax.Device]:
    """Each GPU by its CUDA index, or none if JAX has no CUDA plugin or is told not to use it.

    One client serves all the GPUs. XLA remembers which ones its first client could see, and would
    hide the others from every later client, including the user's own.
    """
    platforms = jax.config.values["jax_platforms"]
    if platforms and {"cuda", "gpu"}.isdisjoint(platforms.split(",")):
        return {}
    # Asking for an unknown platform makes JAX load its plugins, without starting any of them.
    with contextlib.suppress(NotImplementedError):
        get_topology_desc(platform="no such platform")
    if not xla_client.pjrt_plugin_loaded("cuda"):
        return {}
    if not xla_client.pjrt_plugin_initialized("cuda"):
        xla_client.initialize_pjrt_plugin("cuda")
    # This allocator keeps no memory between calls, and waits for pending kernels before it frees.
    options: dict[str, Any] = {
        "platform_name": "cuda",
        "allocator": "platform",
        "preallocate": False,
    }
    client: Any = xla_client.make_c_api_client("cuda", options)
    return {device.local_hardware_id: device for device in client.local_devices()}


def _record_fork() -> None:
    """In a forked child, record whether the parent had started a private client or a backend."""
    global _forked_after_jax_ran
    starts = _start_cpu.cache_info(), _start_gpus.cache_info(), _backend_starts()
    _forked_after_jax_ran = any(cache.misses for cache in starts)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)
