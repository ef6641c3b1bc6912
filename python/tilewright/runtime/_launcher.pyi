from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

OPERATORS: list[str]

def classify_by(function: Callable[[type], int | Framework], /) -> None: ...
def call_by_routes(kind: type, is_watched: bool, /) -> None: ...
def bypass(setting: bool, /) -> bool: ...
def use_driver(resolver: int, /) -> None: ...

class Binary:
    def __init__(self, cubin: bytes, /) -> None: ...

class Function:
    def __init__(
        self, binary: Binary, symbol: str, threads: int, shared: int, cluster: int, streams: bool, /
    ) -> None: ...

class Framework:
    def __init__(self, adapter: object, /) -> None: ...

class Torch(Framework): ...

class Launches:
    def __init__(
        self,
        description: bytes,
        functions: Sequence[Function],
        device: int,
        stream: int,
        lender: Callable[[int], int],
        /,
    ) -> None: ...
    def run(self) -> None: ...

class Routes:
    def __init__(self, is_operator: bool, /) -> None: ...
    def take(
        self, args: tuple[Any, ...], keywords: Mapping[str, Any] | None, state: Hashable
    ) -> Any: ...
    def read(
        self,
        args: tuple[Any, ...],
        keywords: Mapping[str, Any] | None,
        state: Hashable,
        admits: Callable[[Any], bool],
    ) -> tuple[list[int], int, bool] | None: ...
    def add(
        self,
        signature: Sequence[int],
        description: bytes,
        functions: Sequence[Function],
        function: Callable[..., Any] | None,
        device: int,
    ) -> None: ...
    def first_without(self, signature: Sequence[int], calls: np.ndarray, start: int, /) -> int: ...
