"""Hooks that rewrite TileLang's CUDA C++, of which Tilewright has none.

Packages register one as they are imported, so only the kernels that it may be meant for fail.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.compat.devices import Target
from tilewright.errors import CompileError
from tilewright.runtime.kernel import Kernel, observers

Hook = Callable[[str, Any], str]


def register_cuda_postproc(func: Hook, override: bool = True) -> Hook:
    """Refuses the kernels of the hook's own file, and any whose PTX it would change."""
    file = func.__code__.co_filename

    def refuse(kernel: Kernel) -> None:
        source = kernel.get_kernel_source()
        if f'"{file}"' in kernel.program.ir or func(source, Target(kernel.target)) != source:
            raise CompileError(
                f"{kernel.program.name} cannot be compiled: {file} registers a hook that rewrites "
                "its CUDA C++, and Tilewright emits PTX; make that change in the kernel"
            )

    observers.append(refuse)
    return func
