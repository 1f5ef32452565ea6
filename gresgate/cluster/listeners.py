from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, ParamSpec

_P = ParamSpec("_P")


class Listeners(Generic[_P]):
    """Functions to call on a change. They run at once, so they only take notes."""

    def __init__(self) -> None:
        self._functions: list[Callable[_P, None]] = []

    @contextmanager
    def adding(self, function: Callable[_P, None]) -> Iterator[None]:
        self._functions.append(function)
        try:
            yield
        finally:
            self._functions.remove(function)

    def tell(self, *args: _P.args, **kwargs: _P.kwargs) -> None:
        for function in self._functions:
            function(*args, **kwargs)
