"""Telling an ordinary call from one that torch is tracing or transforming."""

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def is_plain_call(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary tensors, and torch is neither tracing nor transforming the call.

    A custom op's function can then be called directly. Going through the op takes longer than a
    small draw.
    """
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_in_torch_dispatch_mode():
        return False
    for tensor in tensors:
        if tensor is not None and not (
            type(tensor) is Tensor
            and not tensor.is_meta
            and torch.func.debug_unwrap(tensor) is tensor
        ):
            return False
    return True
