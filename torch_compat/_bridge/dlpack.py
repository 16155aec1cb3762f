"""Every crossing between torch and JAX. Only the private clients' import is in `runtime`."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from jaxsample._interop import read_array, read_reals
from torch_compat._bridge.runtime import adopt, on_device, private_device


def to_jax(tensor: torch.Tensor, *, copy: bool = True) -> Array:
    """The tensor's values as a JAX array on the same device, without its autograd history.

    With x64 off, a 64-bit tensor is narrowed only if that changes no value, and is an error
    otherwise. Like any use of JAX, this starts JAX's backends.

    Args:
        tensor: Any dense tensor, whatever its strides.
        copy: Give the array its own memory. With `False` a contiguous tensor is shared, and you
            must not write to it while the array, or anything computed from it, is in use.
    """
    plain = _row_major(_narrow(_plain(tensor)))
    if copy and plain.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr():
        plain = plain.clone()
    return jax.dlpack.from_dlpack(plain)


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
    """Run `function` on pytrees of tensors, which it reads in place and must not keep.

    The results are tensors on the device of the last tensor argument, with indices as int64.
    """
    if torch.compiler.is_compiling():  # which would try to trace JAX itself
        return torch.compiler.disable(_call_jax)(function, arguments)
    return _call_jax(function, arguments)


def _call_jax(function: Callable[..., Any], arguments: Any) -> Any:
    tensors = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, torch.Tensor)]
    if any(torch.func.debug_unwrap(tensor) is not tensor for tensor in tensors):
        raise NotImplementedError(
            "torch.func does not apply here: use batch axes and torch.autograd"
        )
    device = tensors[-1].device if tensors else torch.device("cpu")
    place = private_device(device.index if device.type == "cuda" else None)
    is_shared = device.type == "cpu" or place.platform != "cpu"

    def over(leaf: Any) -> Any:
        # 64-bit values go through the host, where they are narrowed without harm.
        if (
            isinstance(leaf, torch.Tensor)
            and is_shared
            and leaf.device == device
            and leaf.itemsize < 8
        ):
            return adopt(_row_major(_plain(leaf)), place)
        return to_host(leaf)

    def back(array: Array) -> torch.Tensor:
        tensor = to_torch(array, copy=array.dtype != np.int32)
        return tensor.to(device, torch.int64 if array.dtype == np.int32 else None)

    with on_device(place):
        return jax.tree.map(back, function(*jax.tree.map(over, arguments)))


def draw_key(generator: torch.Generator | None) -> torch.Tensor:
    """The two words of a raw key. torch draws them, so its seeds and `vmap` modes apply."""
    device = "cpu" if generator is None else generator.device
    return torch.randint(2**32, (2,), generator=generator, device=device).cpu().to(torch.uint32)


def as_tensor(values: Any) -> torch.Tensor:
    """Tensors with their gradients; anything else at NumPy's precision, where torch's rounds."""
    values = _stacked(values)
    if isinstance(values, torch.Tensor):
        return values
    array = read_array(values)
    return torch.tensor(np.array(read_reals(array, "values") if array.dtype == object else array))


class _OneIndex(torch.Tensor):
    """A batch of one. NumPy would take a plain tensor for an integer, and drop the batch axis."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # so that results are plain tensors

    def __index__(self) -> NoReturn:
        raise TypeError("a batch of indices is not an integer")


def as_batch(indices: torch.Tensor) -> torch.Tensor:
    return indices.as_subclass(_OneIndex) if indices.shape == (1,) else indices


def to_batches(indices: np.ndarray, size: int) -> list[torch.Tensor]:
    """Fresh tensors of the int64 that torch wants."""
    batches = list(torch.from_dlpack(indices.astype(np.int64)).split(size))
    return list(map(as_batch, batches)) if size == 1 else [*batches[:-1], as_batch(batches[-1])]


def to_host(values: Any) -> Any:
    """A tensor as a NumPy array, shared if it is on the CPU, at its full precision.

    A list of tensors is stacked, and anything else is returned as it is.
    """
    values = _stacked(values)
    if not isinstance(values, torch.Tensor):
        return values
    if torch.func.debug_unwrap(values) is not values:
        raise RuntimeError(
            "a sampler cannot be made or read inside torch.vmap or torch.func: draw with "
            "torch_compat.multinomial there, or step many chains with torch_compat.transition"
        )
    plain = _plain(values).cpu()
    if plain.dtype == torch.bfloat16:  # which NumPy's DLPack does not know
        return np.from_dlpack(plain.view(torch.int16)).view(jnp.bfloat16)
    return np.from_dlpack(plain)


def _stacked(values: Any) -> Any:
    if isinstance(values, list | tuple) and any(
        issubclass(kind, torch.Tensor) for kind in set(map(type, values))
    ):
        return torch.stack([torch.as_tensor(value) for value in values])
    return values


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """DLPack refuses autograd history, and ignores a view's pending negation or conjugation."""
    return tensor.detach().resolve_conj().resolve_neg()


def _row_major(tensor: torch.Tensor) -> torch.Tensor:
    """`contiguous` alone keeps any stride on an axis of size 1, which JAX reads as a layout."""
    return tensor.contiguous().view(-1).view(tensor.shape)


_NARROWER = {
    torch.int64: torch.int32,
    torch.uint64: torch.uint32,
    torch.float64: torch.float32,
    torch.complex128: torch.complex64,
}


def _narrow(tensor: torch.Tensor) -> torch.Tensor:
    if jax.enable_x64.value or tensor.dtype not in _NARROWER:
        return tensor
    narrow = tensor.to(_NARROWER[tensor.dtype])
    if not ((narrow.to(tensor.dtype) == tensor) | (tensor != tensor)).all():
        raise ValueError(
            f"this {tensor.dtype} tensor has values that {narrow.dtype} cannot hold: "
            "turn on jax_enable_x64, or convert it yourself"
        )
    return narrow
