"""Raising an error from a compiled CPU program through a custom call, without a host callback.

JAX 0.10 leaves any program with a host callback out of its persistent compilation cache. A program
refers to a custom call only by name, so it can be cached. The call's handler is written with
ctypes, against version 0.3 of XLA's `xla/ffi/api/c_api.h`. The structures below mirror that header,
but each is declared only as far as the last field that is used.
"""

import ctypes
import functools
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p

import jax
from jax import Array

_API_VERSION = {"major": 0, "minor": 3}
_METADATA_QUERY = 1  # the kind of extension with which XLA asks for a handler's API version
_INVALID_ARGUMENT = 3  # an error code


def _struct(**fields: type) -> type[ctypes.Structure]:
    """Return a C structure type that has these fields, in this order."""
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


# Most structures in the API start with their own size and a pointer to a list of extensions.
_extensible = functools.partial(_struct, struct_size=c_size_t, extension_start=c_void_p)
_Version = _extensible(major=c_int, minor=c_int)
_Metadata = _struct(struct_size=c_size_t, version=_Version, traits=ctypes.c_uint32)
_Query = _struct(struct_size=c_size_t, kind=c_int, next=c_void_p, metadata=POINTER(_Metadata))
_Error = _extensible(message=c_char_p, code=c_int)
_Api = _extensible(
    version=_Version, internal=c_void_p, create_error=ctypes.CFUNCTYPE(c_void_p, POINTER(_Error))
)
_Buffer = _extensible(dtype=c_int, data=POINTER(c_int32), rank=c_int64, dims=POINTER(c_int64))
_Buffers = _extensible(count=c_int64, kinds=c_void_p, buffers=POINTER(POINTER(_Buffer)))
_Text = _struct(start=c_void_p, length=c_size_t)
_Attributes = _extensible(
    count=c_int64, kinds=c_void_p, names=c_void_p, texts=POINTER(POINTER(_Text))
)
_CallFrame = _extensible(
    api=POINTER(_Api),
    context=c_void_p,
    stage=c_int,
    arguments=_Buffers,
    results=_Buffers,
    attributes=_Attributes,
)


def register_failing_call(
    name: str, explain: Callable[[list[int], str], str]
) -> Callable[..., Array]:
    """Return a traceable function `fail(numbers, context)`, which makes its program fail.

    `numbers` is an int32 vector, `context` is a static string, and the error's message is
    `explain(numbers, context)`. The call fails whenever it runs, so it belongs in a branch of a
    `cond`. Its handler is registered with XLA under `name` when `fail` is first traced.
    """

    @ctypes.CFUNCTYPE(c_void_p, POINTER(_CallFrame))
    def handler(pointer: "ctypes._Pointer[ctypes.Structure]") -> int | None:
        """Return the address of a new XLA error, or None after answering a metadata query."""
        frame = pointer.contents
        query = ctypes.cast(frame.extension_start, POINTER(_Query))
        if query and query.contents.kind == _METADATA_QUERY:
            metadata = query.contents.metadata.contents
            metadata.version = _Version(ctypes.sizeof(_Version), **_API_VERSION)
            metadata.traits = 0
            return None
        buffer, text = frame.arguments.buffers[0].contents, frame.attributes.texts[0].contents
        context = ctypes.string_at(text.start, text.length).decode()
        message = explain(buffer.data[: buffer.dims[0]], context).encode()
        error = _Error(ctypes.sizeof(_Error), message=message, code=_INVALID_ARGUMENT)
        return frame.api.contents.create_error(error)

    @functools.cache  # Register only once. This closure also keeps `handler` alive.
    def register() -> None:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")

    def fail(numbers: Array, context: str) -> Array:
        register()
        result = jax.ShapeDtypeStruct((), numbers.dtype)
        return jax.ffi.ffi_call(name, result)(numbers, context=context)

    return fail
