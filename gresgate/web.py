"""Request bodies and replies, for the routes that the API server and the scheduler call."""

import re
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response
from starlette.requests import ClientDisconnect

# The API server takes objects of up to 3 MiB, and a review or a list of node names adds little to that.
MAX_BODY_BYTES = 4 * 2**20
MAX_DEPTH = 64  # a pod's managed fields, its deepest part, take about twenty

_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_AS_PARENTHESES = bytes.maketrans(b"[]{}", b"()()")
_ALL_ELSE = bytes(set(range(256)) - set(b'[]{}"'))

_T = TypeVar("_T")
_Endpoint = Callable[[Request], Awaitable[Response]]


def posted_to(routes: APIRouter, path: str) -> Callable[[_Endpoint], None]:
    """Adds a route that reads its own body. `routes.post` would spend a fifth of each call on finding arguments."""
    return lambda endpoint: routes.add_route(path, endpoint, methods=["POST"])


async def read_body(request: Request, kind: type[_T]) -> _T:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES} bytes", {"Connection": "close"})
        if is_too_deep(body):
            raise HTTPException(400, f"the body is nested too deeply: more than {MAX_DEPTH} levels")
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, RecursionError, UnicodeError, ClientDisconnect) as error:
        raise HTTPException(400, f"the body is not a valid {kind.__name__}: {error}") from None


def is_too_deep(body: bytes | bytearray) -> bool:
    """Says whether JSON is nested beyond MAX_DEPTH.

    Takes the innermost brackets away, one level a round. No step looks at single bytes from Python.
    """
    marks = _ESCAPE.sub(b"", body).translate(_AS_PARENTHESES, _ALL_ELSE).replace(b'""', b"")
    brackets = b"".join(marks.split(b'"')[::2])
    for _ in range(MAX_DEPTH):
        if b"()" not in brackets:
            return len(brackets) > MAX_DEPTH  # what is left is unbalanced, which the decoder explains better
        brackets = brackets.replace(b"()", b"")
    return bool(brackets)


def reply(content: object) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")
