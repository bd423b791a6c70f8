"""Compiling a kernel for its signatures, through a cache on disk where there is one."""

import zlib
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding

if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set")

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "nogil": True}
_CPU = zlib.crc32(
    f"{binding.get_host_cpu_name()} {binding.get_host_cpu_features().flatten()}".encode()
)


def kernel(signature: str | list[str], **options: Any) -> Callable[[Callable[..., Any]], Any]:
    def compile_now(function: Callable[..., Any]) -> Any:
        # The cache's files get this name. Unlike nodes that fill it at once must not share one.
        function.__qualname__ += f"_{_CPU:x}"
        try:
            return numba.njit(signature, cache=True, **_OPTIONS, **options)(function)
        except Exception:  # no folder is writable, the disk is full, or a file there is damaged
            return numba.njit(signature, **_OPTIONS, **options)(function)

    return compile_now


def helper(function: Callable[..., Any]) -> Any:
    """It is compiled as a part of the kernels that call it."""
    return numba.njit(**_OPTIONS, forceinline=True)(function)
