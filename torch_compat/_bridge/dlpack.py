"""Conversions between torch tensors, JAX arrays and NumPy arrays, mostly through DLPack.

`call_jax` runs a JAX function on tensors. Every exchange between torch and JAX goes through this
module. Only the step that hands a tensor to a private XLA client is in `runtime`.
"""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from jaxsample._interop import ArrayInput, read_array, read_reals
from torch_compat._bridge.runtime import import_dlpack, on_device, private_device

T = TypeVar("T")

_CPU = torch.device("cpu")
_GPU_ALIGNMENT = 16  # bytes; a row of a matrix may be contiguous and still not aligned
_NUMPY_DTYPES = torch.float32, torch.float64, torch.int64  # the common ones that NumPy also has


def to_jax(tensor: torch.Tensor, *, copy: bool = True) -> Array:
    """The tensor's values as a JAX array on the same device, without its autograd history.

    With x64 off, a 64-bit tensor is narrowed only if that changes no value, and is an error
    otherwise. Like any use of JAX, this starts JAX's backends.

    Args:
        tensor: Any dense tensor, whatever its strides.
        copy: Give the array its own memory. With `False` a contiguous tensor is shared, and you
            must not write to it while the array, or anything computed from it, is in use.
    """
    exported = _row_major(_narrow_losslessly(_exportable(tensor)))
    if copy and exported.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr():
        exported = exported.clone()
    with torch.cuda.device_of(exported):  # torch exports only from its current GPU
        return jax.dlpack.from_dlpack(exported)


def to_torch(array: Array, *, copy: bool = True) -> torch.Tensor:
    """The array's values as a tensor of the same dtype on the same device.

    Args:
        array: A JAX array on one device.
        copy: Give the tensor its own memory. With `False` it is shared, and writing to the tensor
            changes the array.
    """
    tensor = torch.from_dlpack(array)
    return tensor.clone() if copy else tensor


def call_jax(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a JAX function on pytrees of tensors, and return its results as tensors.

    It runs on a private client. The function must not keep its arguments, because they may share
    memory with the tensors. The results are on the device of the last tensor argument, or on the
    CPU if there is none, and int32 results are widened to int64.
    """
    if torch.compiler.is_compiling():  # torch.compile would try to trace JAX's own code
        return torch.compiler.disable(_call_jax)(function, arguments)
    return _call_jax(function, arguments)


def _call_jax(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    results, device = start_jax(function, *arguments)

    def convert_result(array: Array) -> torch.Tensor:
        shared = to_torch(array, copy=False)
        dtype = torch.int64 if array.dtype == np.int32 else shared.dtype
        return copy_into(torch.empty(shared.shape, dtype=dtype, device=device), shared)

    return jax.tree.map(convert_result, results)


def start_jax(function: Callable[..., T], *arguments: Any) -> tuple[T, torch.device]:
    """Begin a `call_jax`, and return JAX's own results and the torch device that they are for.

    This does not wait, so the tensors must not be changed until the results have been read.
    """
    tensors = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, torch.Tensor)]
    if any(torch.func.debug_unwrap(tensor) is not tensor for tensor in tensors):
        raise NotImplementedError(
            "torch.func does not apply here: use batch axes and torch.autograd"
        )
    device = device_of(tensors)
    jax_device = private_device(device.index if device.type == "cuda" else None)
    jax_has_device = device.type == "cpu" or jax_device.platform != "cpu"

    def convert_argument(leaf: Any) -> Any:
        # 64-bit values are passed as NumPy arrays. jaxsample narrows those without changing their
        # meaning, for instance by rescaling weights first.
        if (
            isinstance(leaf, torch.Tensor)
            and jax_has_device
            and leaf.device == device
            and leaf.itemsize < 8
        ):
            with torch.cuda.device_of(leaf):  # torch exports only from its current GPU
                return import_dlpack(_row_major(_exportable(leaf)), jax_device)
        return to_host(leaf)

    with on_device(jax_device):
        return function(*jax.tree.map(convert_argument, arguments)), device


def copy_into(destination: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """`destination.copy_(source)`, for use just before or after a call to JAX.

    On a CPU, NumPy makes the copy. torch would wake its threads, which then spin for milliseconds
    on the cores that XLA needs.
    """
    if destination.is_cpu and source.is_cpu and destination.dtype in _NUMPY_DTYPES:
        np.copyto(destination.numpy(), source.numpy(force=True))
        return destination
    return destination.copy_(source)


def draw_key(generator: torch.Generator | None, device: torch.device = _CPU) -> torch.Tensor:
    """A raw JAX key: the two words of `draw_key_words`, converted to uint32."""
    return draw_key_words(generator, device).to(torch.uint32)


def draw_key_words(generator: torch.Generator | None, device: torch.device) -> torch.Tensor:
    """Two random 32-bit words, as int64 on the CPU, for a draw from input that is on `device`.

    torch draws them, so its seeds and the `randomness` option of `torch.vmap` apply. As in torch's
    own functions, the default generator for CUDA input is that of its GPU.
    """
    if generator is not None:
        device = generator.device
    elif device.type != "cuda":
        device = _CPU
    return torch.randint(2**32, (2,), generator=generator, device=device).cpu()


def device_of(*values: Any) -> torch.device:
    """The device of the last tensor in these pytrees, or the CPU if they hold none."""
    tensors = (leaf for leaf in jax.tree.leaves(values)[::-1] if isinstance(leaf, torch.Tensor))
    return next((tensor.device for tensor in tensors), _CPU)


def as_tensor(values: ArrayInput) -> torch.Tensor:
    """The values as a tensor. A tensor, or a list of tensors, keeps its autograd history.

    Anything else is read through NumPy, because torch would round Python floats to float32.
    """
    values = _stack_tensor_list(values)
    if isinstance(values, torch.Tensor):
        return values
    array = read_array(values)
    return torch.tensor(np.array(read_reals(array, "values") if array.dtype == object else array))


class _BatchOfOne(torch.Tensor):
    """A tensor of one index that cannot be converted to an integer.

    NumPy treats an ordinary tensor of one index as an integer, so indexing an array with it would
    drop the batch axis.
    """

    # As with a `Parameter`, operations on this subclass return ordinary tensors.
    __torch_function__ = torch.nn.Parameter.__torch_function__

    def __index__(self) -> NoReturn:
        raise TypeError("a batch of indices is not an integer")


def as_batch(indices: torch.Tensor) -> torch.Tensor:
    """The indices as a tensor that keeps the batch axis when it indexes a NumPy array."""
    return indices.as_subclass(_BatchOfOne) if indices.shape == (1,) else indices


def to_batches(indices: np.ndarray, size: int) -> list[torch.Tensor]:
    """Copy the indices into int64 tensors of length `size`. The last may be shorter."""
    batches = list(torch.from_dlpack(indices.astype(np.int64)).split(size))
    return list(map(as_batch, batches)) if size == 1 else [*batches[:-1], as_batch(batches[-1])]


@overload
def to_host(values: torch.Tensor) -> np.ndarray: ...
@overload
def to_host(values: None) -> None: ...
@overload
def to_host(values: ArrayInput) -> ArrayInput: ...
def to_host(values: ArrayInput | None) -> ArrayInput | None:
    """A tensor as a NumPy array of the same dtype, which shares its memory if it is on the CPU.

    A list of tensors is stacked first, and anything else is returned as it is.
    """
    values = _stack_tensor_list(values)
    if not isinstance(values, torch.Tensor):
        return values
    if torch.func.debug_unwrap(values) is not values:
        raise RuntimeError(
            "a sampler cannot be made or read inside torch.vmap or torch.func: draw with "
            "torch_compat.multinomial there, or step many chains with torch_compat.transition"
        )
    exported = _exportable(values).cpu()
    if exported.dtype == torch.bfloat16:  # NumPy cannot import this dtype through DLPack
        return np.from_dlpack(exported.view(torch.int16)).view(jnp.bfloat16)
    return np.from_dlpack(exported)


def _stack_tensor_list(values: T) -> T | torch.Tensor:
    """Stack a list or tuple that holds any tensor. Return anything else as it is."""
    if isinstance(values, list | tuple) and any(
        issubclass(kind, torch.Tensor) for kind in set(map(type, values))
    ):
        return torch.stack([torch.as_tensor(value) for value in values])
    return values


def _exportable(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in a form that DLPack exports correctly.

    DLPack refuses a tensor that requires grad, and ignores a view's lazy negation or conjugation.
    """
    return tensor.detach().resolve_conj().resolve_neg()


def _row_major(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with row-major strides on every axis, at an address that XLA accepts.

    `contiguous` alone leaves any stride on an axis of size 1. JAX would read that stride as another
    layout, which compiled functions refuse.
    """
    row_major = tensor.contiguous().view(-1).view(tensor.shape)
    # On a CPU, JAX itself copies an array that is misaligned. On a GPU it would fail.
    return (
        row_major.clone() if tensor.is_cuda and row_major.data_ptr() % _GPU_ALIGNMENT else row_major
    )


_NARROW_DTYPES = {
    torch.int64: torch.int32,
    torch.uint64: torch.uint32,
    torch.float64: torch.float32,
    torch.complex128: torch.complex64,
}


def _narrow_losslessly(tensor: torch.Tensor) -> torch.Tensor:
    """With x64 off, convert a 64-bit tensor to 32 bits, and raise if that changes any value."""
    if jax.enable_x64.value or tensor.dtype not in _NARROW_DTYPES:
        return tensor
    narrow = tensor.to(_NARROW_DTYPES[tensor.dtype])
    is_nan = tensor != tensor
    if not ((narrow.to(tensor.dtype) == tensor) | is_nan).all():
        raise ValueError(
            f"this {tensor.dtype} tensor has values that {narrow.dtype} cannot hold: "
            "turn on jax_enable_x64, or convert it yourself"
        )
    return narrow
