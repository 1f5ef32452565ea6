"""A mutant takes one of the design's rules out of the production code, by rewriting a function's source."""

import inspect
import pkgutil
import sys
import textwrap
from contextlib import ExitStack, contextmanager
from typing import NamedTuple


class Outdated(Exception):
    pass


class Mutant(NamedTuple):
    target: str
    old: str
    new: str
    favoured: str  # what its storms are made of, so that most seeds will do; see `Storm`
    caught_by: str = ""  # words of the promise that must break, if not any will do
    also: tuple[tuple[str, str, str], ...] = ()  # further edits, where two places keep the one rule
    is_rare: bool = False  # about one of its storms in ten catches it, which takes too long for the quick tests


@contextmanager
def mutated(mutant):
    with ExitStack() as edits:
        for edit in (mutant[:3], *mutant.also):
            edits.enter_context(_rewritten(*edit))
        yield


def _function_of(member):
    return member.fget if isinstance(member, property) else getattr(member, "__func__", member)


@contextmanager
def _rewritten(target, old, new):
    function = _function_of(pkgutil.resolve_name(target))
    source, scope, original = textwrap.dedent(inspect.getsource(function)), {}, function.__code__
    if source.count(old) != 1:
        raise Outdated(f"{target} no longer has {old!r} exactly once")
    exec(source.replace(old, new), vars(sys.modules[function.__module__]), scope)
    function.__code__ = _function_of(scope[function.__name__]).__code__
    try:
        yield
    finally:
        function.__code__ = original
