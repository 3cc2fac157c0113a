"""The engine's process. The server starts it with its end of the link as the only argument."""

import gc
import importlib
import logging
import os
import queue
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING

from mlc_paged import processes
from mlc_paged.engine.grammar.trial import CancelledError
from mlc_paged.errors import RankError, UserError
from mlc_paged.logs import show_progress
from mlc_paged.server import link
from mlc_paged.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from mlc_paged.engine.engine import Engine
    from mlc_paged.engine.sequence import Sequence

MAX_COMPILING = 32  # grammars at once

log = logging.getLogger("mlc_paged.server.worker")  # its __name__ is __main__


class Worker:
    """The main thread steps the engine. Others read and check requests, and queue its changes."""

    engine: "Engine"

    def __init__(self, server: link.EngineEnd) -> None:
        self.server = server
        self.changes: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.grammar_threads = ThreadPoolExecutor(MAX_COMPILING)
        self.unjudged: dict[int, threading.Event] = {}  # by call. It is set to cancel the call
        self.step_started: float | None = None

    def or_exit(self, job: Callable[[], None]) -> None:
        processes.run_or_exit(job, self._report)

    def _report(self, error: BaseException) -> None:
        cause = str(error)
        if not isinstance(error, UserError | RankError):
            traceback.print_exception(error)
            cause = f"The engine raised {error!r}."
        self.server.send(link.Failed(cause))

    def run(self) -> None:
        _import_engine()
        start: link.Start = self.server.receive()
        for job in (self._listen, self._beat):
            threading.Thread(target=self.or_exit, args=[job], daemon=True).start()
        engine = self.engine = _load(start, self._fail)
        gc.freeze()  # full collections would otherwise pause every stream
        max_seqs = start.options.max_num_seqs or engine.scheduler.limits.max_seqs
        self.server.send(link.Ready(engine.admission.max_length, max_seqs, engine.stats()))
        while True:
            if not engine.has_work:
                self.changes.get()()
            for _ in range(self.changes.qsize()):
                self.changes.get()()
            self.step_started = time.monotonic()
            deltas = engine.wait() if engine.is_too_early_to_plan else engine.step()
            self.step_started = None
            self.server.send(link.Progress(deltas, engine.stats()))

    def _fail(self, error: Exception) -> None:
        def job() -> None:
            raise error

        self.or_exit(job)

    def _beat(self) -> None:
        """Kernels release the GIL, so this goes on through a long step."""
        while True:
            time.sleep(link.HEARTBEAT_INTERVAL_S)
            started = self.step_started
            self.server.send(link.Heartbeat(time.monotonic() - started if started else 0))

    def _listen(self) -> None:
        while True:
            match message := self.server.receive():
                case link.Submit(requests):
                    cancelled = self.unjudged[requests[0].id] = threading.Event()
                    prepare = partial(self._prepare, message, cancelled)
                    if requests[0].has_grammar:
                        self.grammar_threads.submit(self.or_exit, prepare)
                    else:
                        prepare()
                case link.Cancel(request_ids):
                    if event := self.unjudged.get(request_ids[0]):
                        event.set()
                    for request_id in request_ids:
                        self.changes.put(partial(self.engine.cancel, request_id))
                case link.StopChoice(request_id, index):
                    self.changes.put(partial(self.engine.cancel, request_id, index))

    def _prepare(self, call: link.Submit, cancelled: threading.Event) -> None:
        seqs: list[Sequence] = []
        refusal: Exception | None = None
        try:
            seqs = self.engine.admission.prepare_group(
                call.requests, is_streamed=call.is_streamed, cancelled=cancelled
            )
        except CancelledError:
            pass  # `_judge` sees the same event
        except UserError as error:
            refusal = error
        except BaseException as error:  # a panic in llguidance, too, is this call's alone
            log.exception("A request could not be prepared.")
            refusal = RuntimeError(str(error) or repr(error))
        self.changes.put(partial(self._judge, link.Verdict(call.requests[0].id, refusal), seqs))

    def _judge(self, verdict: link.Verdict, seqs: list["Sequence"]) -> None:
        if self.unjudged.pop(verdict.call_id).is_set():
            return
        for seq in seqs:
            self.engine.add(seq)
        self.server.send(verdict)


def _import_engine() -> None:
    """Meanwhile the server is busy with its own imports."""
    processes.hide_torch()
    # Between kernels, TVM's threads would yield in a loop. While the server parses a body on the
    # same core, each yield gives away a whole time slice, and a step takes 20 times as long.
    os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "0")
    with processes.loading_for_good():
        importlib.import_module("mlc_paged.engine.start")


def _load(start: link.Start, on_rank_failure: Callable[[Exception], None]) -> "Engine":
    from mlc_paged.engine.quota import Pacer
    from mlc_paged.engine.start import start_engine
    from mlc_paged.runtime.ranks.sharded import GroupDevice

    tokenizer = Tokenizer(start.artifact)
    placement = None
    if start.ray_address:
        from mlc_paged.server.ray_ranks import RayPlacement

        placement = RayPlacement(start.ray_address)
    engine = start_engine(start.artifact, tokenizer, start.options, placement)
    if isinstance(engine.executor.device, GroupDevice):  # so that an idle engine notices too
        engine.executor.device.group.on_failure = on_rank_failure
    engine.admission.grammars.warm_up()
    tokenizer.warm_up(for_prompts=False)
    executor = engine.executor
    executor.device.compile_kernels()
    if executor.device.replays_graphs:
        limits = engine.scheduler.limits
        executor.warm_up(
            max_seqs=limits.max_seqs,
            max_tokens=limits.max_tokens,
            max_drafted=engine.drafter.max_tokens if engine.drafter else 0,
        )
    if not engine.overlap:  # or else no step has a time of its own
        engine.pacer = Pacer(executor.cheap_rows, executor.models[0].metadata["hidden_size"])
    return engine


if __name__ == "__main__":
    processes.ignore_stop_signals()
    processes.switch_threads_quickly()
    show_progress()
    worker = Worker(link.EngineEnd(socket.socket(fileno=int(sys.argv[1]))))
    worker.or_exit(worker.run)
