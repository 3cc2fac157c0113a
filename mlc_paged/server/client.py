"""The server's side of the engine: admits calls, and hands each its deltas as they arrive."""

import asyncio
import logging
from typing import NoReturn

from mlc_paged.engine.messages import Delta
from mlc_paged.server import link
from mlc_paged.server.call import TURN_SIZE, Call, size_of
from mlc_paged.server.engine_process import EngineProcess
from mlc_paged.server.errors import ApiError, engine_down, queue_full
from mlc_paged.server.metrics import Metrics
from mlc_paged.server.task import Prepared
from mlc_paged.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class EngineClient:
    """It outlives each engine, and belongs to the event loop."""

    def __init__(self, tokenizer: Tokenizer, max_queue_size: int) -> None:
        self.tokenizer = tokenizer
        self.metrics = Metrics()
        self.max_length = 0
        self._max_queue_size = max_queue_size
        self._max_open_choices = 0
        self._num_open_choices = 0
        self._engine: EngineProcess | None = None
        self._calls: dict[int, Call] = {}  # by the id of each of their requests
        self._next_id = 0
        self._submitting = asyncio.Lock()

    async def serve_with(self, engine: EngineProcess, ready: link.Ready) -> NoReturn:
        """Until the engine fails, which ends every open call."""
        self._engine = engine
        self.max_length = ready.max_length
        self._max_open_choices = ready.max_seqs + self._max_queue_size
        self.metrics.stats = ready.stats
        try:
            await self._dispatch(engine)
        finally:
            self._engine = None
            self.metrics.retire_engine()
            for call in set(self._calls.values()):
                self.end(call, engine_down())

    def require_engine(self) -> EngineProcess:
        if self._engine is None:
            raise engine_down()
        return self._engine

    def require_room(self, num_choices: int) -> None:
        """An idle engine takes any one call, or the largest could never run."""
        self.require_engine()
        if self._num_open_choices and self._num_open_choices + num_choices > self._max_open_choices:
            raise queue_full()

    def open(self, prepared: Prepared) -> Call:
        """Takes a place in the queue for each choice. Whatever follows, `end` must be called."""
        self.require_room(len(prepared.prompts) * prepared.params.n)
        call = Call(prepared, self._next_id, self.tokenizer, self.metrics)
        self._next_id = call.request_ids.stop
        self._calls |= dict.fromkeys(call.request_ids, call)
        self._num_open_choices += len(call.open_choices)
        return call

    async def submit(self, call: Call, is_streamed: bool) -> None:
        """Returns once the engine has accepted the call."""
        async with self._submitting:  # one at a time, so that the link buffers at most one
            await self.require_engine().drain()
            if call.open_choices:
                self.require_engine().send(link.Submit(call.requests, is_streamed))
        await call.accepted()

    def end(self, call: Call, error: ApiError) -> None:
        """Frees what is left of a call, here and in the engine. A finished one is left alone."""
        if not call.open_choices:
            return
        self._num_open_choices -= len(call.open_choices)
        call.fail(error)
        self._forget(call)
        if self._engine:
            self._engine.send(link.Cancel(call.request_ids))

    def _forget(self, call: Call) -> None:
        for request_id in call.request_ids:
            del self._calls[request_id]

    async def _dispatch(self, engine: EngineProcess) -> NoReturn:
        """Takes the steps that have piled up in one turn, so a stream sends them in one write."""
        size = 0
        while True:
            message = await engine.receive()  # gives up the turn only if nothing has arrived
            size += 1
            if isinstance(message, link.Verdict):
                self._judge(message)
            elif isinstance(message, link.Progress):
                self.metrics.stats = message.stats
                for delta in message.deltas:
                    self._deliver(engine, delta)
                    size += size_of(delta)
                    if size >= TURN_SIZE:
                        size = 0
                        await asyncio.sleep(0)

    def _judge(self, verdict: link.Verdict) -> None:
        if call := self._calls.get(verdict.call_id):
            if verdict.refusal:
                self.end(call, ApiError.of(verdict.refusal))
            else:
                call.accept()

    def _deliver(self, engine: EngineProcess, delta: Delta) -> None:
        call = self._calls.get(delta.request_id)
        if call is None:
            return
        try:
            has_finished = call.push(delta)
        except Exception as error:
            if not isinstance(error, ApiError):
                log.exception("A request's tokens could not be turned into text.")
            self.end(call, ApiError.of(error))
            return
        if has_finished:
            self._num_open_choices -= 1
            if not delta.finish_reason:
                engine.send(link.StopChoice(delta.request_id, delta.index))
            if not call.open_choices:
                self._forget(call)
