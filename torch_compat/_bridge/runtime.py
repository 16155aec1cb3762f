"""Running JAX inside a torch process without starting JAX's own backends.

Those would make every `fork` warn, and would take memory on every GPU. Private clients do
neither. They are only semi-public API, so this is the one place that names it.
"""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental.topologies import get_topology_desc
from jax.extend.backend import get_backend
from jaxlib import _jax, xla_client

from jaxsample import checks

_threads_are_lost = False


def can_compute() -> bool:
    """False in a process that was forked after JAX had run, where XLA would hang."""
    return not _threads_are_lost


def private_device(gpu: int | None = None) -> Any:
    """The CUDA device with this index if JAX has its CUDA plugin, and otherwise the CPU."""
    if _threads_are_lost:
        raise RuntimeError(
            "torch_compat cannot compute in a process that was forked after JAX had run, as XLA "
            "would hang. Sample in the main process, or start workers with 'spawn' or "
            "'forkserver'. Only multinomial, transition and SequentialSampler work here."
        )
    return _start(gpu)


def on_private_cpu() -> contextlib.AbstractContextManager[None]:
    """A context in which JAX computes on the private CPU client."""
    return on_device(private_device())


@contextlib.contextmanager
def on_device(device: Any) -> Iterator[None]:
    """Our checks stay on here: torch has no use for an index that marks a bad row."""
    with jax.default_device(device), checks(True):
        yield


def adopt(tensor: Any, device: Any) -> jax.Array:
    """`jax.dlpack.from_dlpack` for a private device, on which the tensor already lies."""
    # Given JAX's stream, the producer makes it wait for the work that is pending on its own.
    stream = None if device.platform == "cpu" else device.get_stream_for_external_ready_events()
    return _jax.dlpack_managed_tensor_to_buffer(
        tensor.__dlpack__(stream=stream), device, stream, None
    )


@functools.cache
def _start(gpu: int | None) -> Any:
    client: Any
    if gpu is None:
        client = xla_client.make_cpu_client(num_devices=1)
        return client.local_devices()[0]
    with contextlib.suppress(NotImplementedError):  # loads the plugins, and starts none of them
        get_topology_desc(platform="no such platform")
    if not xla_client.pjrt_plugin_loaded("cuda"):
        return _start(None)
    if not xla_client.pjrt_plugin_initialized("cuda"):
        xla_client.initialize_pjrt_plugin("cuda")
    # This allocator holds nothing between calls, and waits for pending kernels before it frees.
    options: Any = {"allocator": "platform", "preallocate": False, "visible_devices": [gpu]}
    client = xla_client.make_c_api_client("cuda", {"platform_name": "cuda", **options})
    return client.local_devices()[0]


def _note_fork() -> None:
    global _threads_are_lost
    _threads_are_lost = bool(_start.cache_info().currsize or get_backend.cache_info().misses)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
