"""Asks a service in this process: through a route's handler, or through the whole application."""

import asyncio
import json
import re

import httpx

from samebit.frontend.protocols.encoding import encode
from samebit.frontend.protocols.routes import POST_ROUTES
from samebit.frontend.protocols.service import ReplyMeta, Service
from samebit.frontend.server.app import build_app


async def prepared(service, path, body):
    """Returns a generation that has not started, or the reply of a route that generates nothing."""
    (route,) = (route for route in POST_ROUTES if path in route.paths)
    return await route.answer(service, body, ReplyMeta("id", created=0))


def written(generation, index, output):
    """Returns the chunks of one output of a stream."""
    generation.note(index, output)
    return generation.write(index, output)


def as_read(reply):
    """Returns a reply or a chunk as a client reads it."""
    return "[DONE]" if (text := encode(reply)) == b"[DONE]" else json.loads(text)


class App:
    """A server with no socket. `defaults` are fields that every request gets."""

    def __init__(self, engine, defaults=(), **settings):
        self._defaults = dict(defaults)
        self.service = Service(engine=engine, model_names=("tiny",), **settings)
        self._app = build_app(self.service, max_open_requests=9)

    def send(self, path, body):
        async def send():
            transport = httpx.ASGITransport(self._app)
            async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
                return await http.post(path, json=self._defaults | body)

        return asyncio.run(send())

    def post(self, path, body):
        response = self.send(path, body)
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, path, body):
        text = self.send(path, body | {"stream": True}).text
        return [json.loads(data) for data in re.findall("^data: (.*)", text, re.MULTILINE)]

    def prompt(self, path, body):
        ids = self.post(path, body | {"return_token_ids": True})["prompt_token_ids"]
        return self.service.engine.codec.backend.decode(ids, skip_special_tokens=False)
