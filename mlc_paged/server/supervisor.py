"""Keeps an engine running: when one fails it starts the next, until failures come too often."""

import asyncio
import logging
import time
from typing import NoReturn

from mlc_paged.errors import UserError
from mlc_paged.options import ServerOptions
from mlc_paged.server import link
from mlc_paged.server.client import EngineClient
from mlc_paged.server.engine_process import EngineFailedError, EngineProcess
from mlc_paged.server.launch import Launch, launch
from mlc_paged.text.tokenizer import Tokenizer

HEALTHY_AFTER_S = 60  # an engine that has served this long wipes out the failures before it
MAX_DELAY_S = 10

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(
        self, start: link.Start, options: ServerOptions, first: Launch | None = None
    ) -> None:
        """`first` is the first engine's process, if it has been started already."""
        self.client = EngineClient(Tokenizer(start.artifact, start.chat), options.max_queue_size)
        self._start = start
        self._launched = first
        self._options = options
        self._first_is_ready = asyncio.Event()
        self._ready_at: float | None = None  # of the present engine

    async def start(self) -> asyncio.Task[NoReturn]:
        """Returns once the first engine is ready.

        The task raises the reason if it gives up, and cancelling it ends the engine.
        """
        task = asyncio.create_task(self._supervise())
        ready = asyncio.create_task(self._first_is_ready.wait())
        try:
            await asyncio.to_thread(self.client.tokenizer.warm_up, for_prompts=True)  # meanwhile
        except UserError:
            task.cancel()
            ready.cancel()
            await asyncio.wait([task, ready])
            raise
        await asyncio.wait([task, ready], return_when=asyncio.FIRST_COMPLETED)
        ready.cancel()
        if task.done():
            task.result()
        return task

    async def _supervise(self) -> NoReturn:
        num_failures = 0
        while True:
            cause = await self._run_one_engine()
            if not self._first_is_ready.is_set():
                raise UserError(cause)  # a wrong option or artifact would only fail again
            if self._ready_at and time.monotonic() - self._ready_at > HEALTHY_AFTER_S:
                num_failures = 0
            num_failures += 1
            if num_failures > self._options.max_engine_restarts:
                raise UserError(
                    "The engine has failed, and the server stops, since --max_engine_restarts is "
                    f"{self._options.max_engine_restarts}. {cause}"
                )
            await asyncio.sleep(min(num_failures - 1, MAX_DELAY_S))
            log.info("Starting a new engine.")
            self.client.metrics.num_engine_restarts += 1

    async def _run_one_engine(self) -> str:
        """Gives the cause of its end."""
        self._ready_at = None
        process, self._launched = self._launched or launch(), None
        timeout_s = self._options.step_timeout_s
        async with EngineProcess.started(process, self._start, timeout_s) as engine:
            try:
                ready = await engine.receive()
                assert isinstance(ready, link.Ready)
                self._ready_at = time.monotonic()
                if self._first_is_ready.is_set():
                    log.info("The new engine is serving.")
                self._first_is_ready.set()
                await self.client.serve_with(engine, ready)
            except EngineFailedError as failure:
                if self._first_is_ready.is_set():
                    log.error("%s\nIts open requests end with 503.", failure)
                return str(failure)
