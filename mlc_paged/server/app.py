"""The routes."""

import asyncio
import contextlib
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from mlc_paged.engine.params import SamplingParams
from mlc_paged.errors import UserError
from mlc_paged.server.client import Call, EngineClient
from mlc_paged.server.errors import ApiError
from mlc_paged.server.replies import ChatReply, CompletionReply, Reply
from mlc_paged.server.schemas import MAX_BODY_BYTES, MAX_CHOICES, ChatBody, CompletionBody

EVENT_STREAM = (b"content-type", b"text/event-stream")
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def _error_response(error: ApiError) -> Response:
    return Response(
        json.dumps(error.body), error.status, _HEADERS.get(error.status), "application/json"
    )


async def _handle_error(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _error_response(ApiError(error.status_code, error.detail))
    return _error_response(error if isinstance(error, ApiError) else ApiError(400, str(error)))


async def read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > MAX_BODY_BYTES:
            raise too_large
    return bytes(data)


class Generation(Response):
    """Runs a call for exactly as long as its connection lasts."""

    def __init__(self, submit: Callable[[], Call], reply_for: Callable[[Call], Reply]) -> None:
        super().__init__()
        self.submit, self.reply_for = submit, reply_for

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = self.submit()
        hang_up = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        hang_up.add_done_callback(lambda _: call.abort())
        try:
            await call.accepted()
            reply = self.reply_for(call)
            if reply.body.stream:
                await self._stream(reply, send)
            else:
                text = await asyncio.to_thread(reply.render, await reply.collect())
                await Response(text, media_type="application/json")(scope, receive, send)
        finally:
            hang_up.cancel()
            call.abort()

    @staticmethod
    async def _stream(reply: Reply, send: Send) -> None:
        headers = [EVENT_STREAM, (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        async for text in reply.events():
            part = {"type": "http.response.body", "body": text.encode(), "more_body": True}
            await send(part | {"num_tokens": reply.call.num_generated_tokens})  # for a relay
        await send({"type": "http.response.body", "body": b""})


class Service(ABC):
    """`names` are those that requests may call the model by. The first is the one listed."""

    def __init__(self, names: list[str], api_key: str | None, max_length: int) -> None:
        self.names, self.api_key, self.max_length = names, api_key, max_length
        self.created = int(time.time())

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Entered on the event loop, for as long as it serves."""
        return contextlib.nullcontext()

    @abstractmethod
    async def health(self) -> Response: ...

    @abstractmethod
    async def metrics(self) -> Response: ...

    @abstractmethod
    async def completions(self, request: Request) -> Response: ...

    @abstractmethod
    async def chat_completions(self, request: Request) -> Response: ...

    async def authorize(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if self.api_key and not (
            scheme.lower() == "bearer"
            and secrets.compare_digest(key.encode("latin-1"), self.api_key.encode())
        ):
            raise ApiError(
                401, "Send the server's API key as a bearer token.", code="invalid_api_key"
            )

    async def models(self) -> dict[str, Any]:
        return {"object": "list", "data": [await self.model(self.names[0])]}

    async def model(self, name: str) -> dict[str, Any]:
        self._require_model(name)
        return {
            "id": name,
            "object": "model",
            "created": self.created,
            "owned_by": "mlc-paged",
            "max_model_len": self.max_length,
        }

    def _require_model(self, name: str | None) -> None:
        if name and name not in self.names:
            raise ApiError(
                404,
                f"The model {name[:200]!r} is not here. Use {self.names[0]!r}.",
                "model",
                "model_not_found",
            )


class EngineService(Service):
    """The routes of one engine."""

    def __init__(self, client: EngineClient, names: list[str], api_key: str | None) -> None:
        super().__init__(names, api_key, client.max_length)
        self.client = client

    def running(self) -> contextlib.AbstractContextManager[None]:
        return self.client.listening()

    async def health(self) -> Response:
        return _error_response(self.client.failure) if self.client.failure else Response()

    async def metrics(self) -> Response:
        return Response(self.client.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    async def completions(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody, CompletionReply)

    async def chat_completions(self, request: Request) -> Response:
        return await self._generate(request, ChatBody, ChatReply)

    async def _generate(
        self, request: Request, kind: type[CompletionBody | ChatBody], reply: Callable[..., Reply]
    ) -> Response:
        self.client.require_room(1)
        # Tokenizing releases the GIL, so in a thread a long prompt stalls no stream.
        body, prompts, params = await asyncio.to_thread(
            self._prepare, kind, await read_body(request)
        )
        return Generation(
            lambda: self.client.submit(prompts, params),
            lambda call: reply(body, call, body.model or self.names[0]),
        )

    def _prepare(
        self, kind: type[CompletionBody | ChatBody], data: bytes
    ) -> tuple[CompletionBody | ChatBody, list[list[int]], SamplingParams]:
        body, tokenizer, limit = kind.parse(data), self.client.tokenizer, self.client.max_length
        self._require_model(body.model)
        params = body.params()
        is_scored = params.logprobs is not None or params.prompt_logprobs is not None
        if params.stop_strings or is_scored or (isinstance(body, CompletionBody) and body.echo):
            tokenizer.require()
        if isinstance(body, ChatBody):
            prompts = [
                tokenizer.encode_chat([message.plain() for message in body.messages], limit)[1]
            ]
        elif len(body.prompts) * body.n > MAX_CHOICES:
            raise ApiError(
                400, f"The number of prompts times n must be at most {MAX_CHOICES}.", "prompt"
            )
        else:
            prompts = [
                tokenizer.encode(p, body.add_special_tokens, limit) if isinstance(p, str) else p
                for p in body.prompts
            ]
        longest, wanted = max(map(len, prompts)), params.max_tokens or 1
        if longest + wanted > limit:
            raise ApiError(
                400,
                f"This model's maximum context length is {limit} tokens, and a prompt of {longest} "
                f"with {wanted} to generate is more. Shorten the prompt or lower max_tokens.",
                code="context_length_exceeded",
            )
        return body, prompts, params


def make_app(service: Service) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with service.running():
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    for kind in (ApiError, UserError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _handle_error)
    guarded = [Depends(service.authorize)]
    app.get("/health")(service.health)
    app.get("/metrics")(service.metrics)
    app.get("/v1/models", dependencies=guarded)(service.models)
    app.get("/v1/models/{name:path}", dependencies=guarded)(service.model)
    app.post("/v1/completions", dependencies=guarded)(service.completions)
    app.post("/v1/chat/completions", dependencies=guarded)(service.chat_completions)
    return app
