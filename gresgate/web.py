"""Request bodies and replies, for the routes that the API server and the scheduler call."""

from typing import TypeVar

import msgspec
from fastapi import HTTPException, Request, Response
from starlette.requests import ClientDisconnect

# The API server takes objects of up to 3 MiB, and a review or a list of node names adds little to that.
MAX_BODY_BYTES = 4 * 2**20

_T = TypeVar("_T")


async def read_body(request: Request, kind: type[_T]) -> _T:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES} bytes", {"Connection": "close"})
        return msgspec.json.decode(body, type=kind)
    except RecursionError:
        raise HTTPException(400, "the body is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeError, ClientDisconnect) as error:
        raise HTTPException(400, f"the body is not a valid {kind.__name__}: {error}") from None


def reply(content: object) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")
