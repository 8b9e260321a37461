"""OpenAI's and Anthropic's interfaces. A lender's server speaks both, so requests pass through as they are."""

import time
from collections.abc import AsyncGenerator
from typing import Any, get_args

from aiohttp import web

from ...api.models import ListedModel
from ...errors import BadInput
from ...protocol.models import Route
from . import answers
from .replies import Handler, json_reply, read, stream_reply
from .router import Router, Wish


async def ask(router: Router, wish: Wish, route: Route, asked: dict[str, Any]) -> bytes:
    async with router.post(wish, route, asked) as (lease, answer):
        await answers.check(answer, lease.figures.peer)
        return await answers.whole(answer, wish.name)


async def ask_for_events(router: Router, wish: Wish, route: Route, asked: dict[str, Any]) -> AsyncGenerator[bytes]:
    async with router.post(wish, route, asked) as (lease, answer):
        await answers.check(answer, lease.figures.peer)
        async for run in answers.events(answer, lease.figures):
            yield run


class OpenAi:
    def __init__(self, router: Router) -> None:
        self._router = router

    def routes(self) -> dict[tuple[str, str], Handler]:
        table: dict[tuple[str, str], Handler] = {("POST", route): self.passing(route) for route in get_args(Route)}
        return table | {("GET", "/v1/models"): self._models, ("GET", "/v1/models/{name:.+}"): self._model}

    def passing(self, route: Route) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            asked = await read(request, dict[str, Any])
            if not isinstance(name := asked.get("model") or "", str):
                raise BadInput("The request's `model` must be a name. `neargpu models` lists them.")
            wish = await self._router.wish(name, embeddings=route == "/v1/embeddings")
            if asked.get("stream") is True and route not in ("/v1/embeddings", "/v1/messages/count_tokens"):
                return await stream_reply(request, ask_for_events(self._router, wish, route, asked))
            return web.Response(body=await ask(self._router, wish, route, asked), content_type="application/json")

        return handle

    def _described(self, model: ListedModel) -> dict[str, Any]:
        """With the fields of both interfaces, which do not clash."""
        added = int(own.added if (own := self._router.library.find(model.name)) else 0)
        openai = {"id": model.name, "object": "model", "created": added, "owned_by": model.lender or "you"}
        date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(added))
        return openai | {"type": "model", "display_name": model.name, "created_at": date}

    async def _models(self, request: web.Request) -> web.StreamResponse:
        data = [*map(self._described, await self._router.listed())]
        ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {}
        return json_reply({"object": "list", "data": data, "has_more": False, **ends})

    async def _model(self, request: web.Request) -> web.StreamResponse:
        name = (await self._router.wish(request.match_info["name"])).name
        return json_reply(self._described(next(each for each in await self._router.listed() if each.name == name)))
