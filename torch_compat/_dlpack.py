"""Every crossing between torch and JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array


def to_jax(tensor: torch.Tensor, *, copy: bool = True) -> Array:
    """The tensor's values as a JAX array on the same device, without its autograd history.

    With x64 off, a 64-bit tensor is narrowed only if that changes no value, and is an error
    otherwise.

    Args:
        tensor: Any dense tensor, whatever its strides.
        copy: Give the array its own memory. With `False` a contiguous tensor is shared, and you
            must not write to it while the array, or anything computed from it, is in use.
    """
    plain = _narrow(_plain(tensor)).contiguous()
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


def to_indices(indices: Array | np.ndarray) -> torch.Tensor:
    """Indices that nothing else holds, as the int64 that torch wants."""
    return torch.from_dlpack(indices).long()


def to_host(values: Any) -> Any:
    """A tensor as a NumPy array, shared if it is on the CPU, at its full precision.

    A list of tensors is stacked, and anything else is returned as it is.
    """
    if isinstance(values, list | tuple) and values and isinstance(values[0], torch.Tensor):
        values = torch.stack([torch.as_tensor(value) for value in values])
    if not isinstance(values, torch.Tensor):
        return values
    plain = _plain(values).cpu()
    if plain.dtype == torch.bfloat16:  # which NumPy's DLPack does not know
        return np.from_dlpack(plain.view(torch.int16)).view(jnp.bfloat16)
    return np.from_dlpack(plain)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """DLPack refuses autograd history, and ignores a view's pending negation or conjugation."""
    return tensor.detach().resolve_conj().resolve_neg()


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
