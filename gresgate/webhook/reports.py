"""The routes that change nothing: they tell who has each GPU, and hear who ends a pod."""

from collections.abc import Awaitable, Callable

import msgspec
from fastapi import APIRouter, Request, Response

from gresgate.core.objects.records import Resource, UserInfo
from gresgate.core.report.status import Query, Status, StatusReview
from gresgate.web import posted_to
from gresgate.webhook.mutation import Changed
from gresgate.webhook.reviews import Asked, answered, review


def report_routes(
    status: Callable[[Query, UserInfo], Awaitable[Status]], note_request: Callable[[str, str, str], None]
) -> APIRouter:
    routes = APIRouter()

    async def answer(asked: Asked) -> Changed:
        raise answered(await status(msgspec.convert(asked.object, StatusReview).spec, asked.user_info))

    async def note(asked: Asked) -> Changed:
        if not asked.dry_run:
            name = asked.name or msgspec.convert(asked.old_object, Resource).key  # a whole collection has no name
            note_request(asked.namespace, name, asked.user_info.username)
        return Changed(asked.object or {})

    @posted_to(routes, "/mutate/status-reviews")
    async def status_review(request: Request) -> Response:
        return await review(request, answer, "StatusReview")

    @posted_to(routes, "/mutate/pod-endings")
    async def pod_ending(request: Request) -> Response:
        return await review(request, note)

    return routes
