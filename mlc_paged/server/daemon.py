"""Starts and stops the server."""

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
from dataclasses import replace
from types import FrameType

import uvicorn
import uvloop

from mlc_paged import processes
from mlc_paged.artifact import Manifest
from mlc_paged.errors import UserError
from mlc_paged.options import ServerOptions
from mlc_paged.server.app import Service, ServiceSettings, make_app
from mlc_paged.server.connection import Connection
from mlc_paged.server.engine_service import EngineService
from mlc_paged.server.launch import Launch
from mlc_paged.server.link import Start
from mlc_paged.server.supervisor import Supervisor

API_KEY_VARIABLE = "MLC_PAGED_API_KEY"
STALL_TIMEOUT_S = 60
DRAIN_TIMEOUT_S = 600
BACKLOG = 4096

log = logging.getLogger(__name__)


def listen(options: ServerOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server(
            (options.host, options.port), family=family, backlog=BACKLOG
        )
    except OSError as error:
        raise UserError(
            f"Cannot listen on {options.host} port {options.port}: {error.strerror}. Choose "
            "another --port or --host."
        ) from None
    # Connections inherit both. With the second, the kernel drops a client that stops reading.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * STALL_TIMEOUT_S)
    return listener


def serve(
    listener: socket.socket,
    model: str,
    start: Start,
    options: ServerOptions,
    first: Launch | None = None,
) -> None:
    """`model` is what the user named, and `start` has the artifact that it led to."""
    api_key = os.environ.get(API_KEY_VARIABLE) if options.api_key is None else options.api_key
    if api_key == "":
        raise UserError(
            f"The API key is empty. Set a key, or leave out --api_key and {API_KEY_VARIABLE}."
        )
    served_name = options.served_model_name
    settings = ServiceSettings(
        names=[served_name] if served_name else Manifest.read(start.artifact).names(model),
        api_key=api_key,
        read_timeout_s=options.read_timeout_s,
        allowed_origins=options.origins,
        logs_requests=not options.disable_log_requests,
        adapters=start.options.named_adapters,
    )
    for name in settings.adapters.keys() & settings.names:
        raise UserError(f"{name!r} is the model's name. Give the adapter another.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    processes.switch_threads_quickly()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # one a connection
    if options.replicas:
        from mlc_paged.server.cluster import deployed
        from mlc_paged.server.relay import ReplicaService

        with deployed(start, settings, options, listener.getsockname()[1]) as handle:
            http = _HttpServer(ReplicaService(handle, settings))
            uvloop.run(http.serve([listener]))
    else:
        processes.hide_torch()
        start = replace(start, ray_address=options.ray_address)
        uvloop.run(_serve_one_engine(listener, start, settings, options, first))


async def _serve_one_engine(
    listener: socket.socket,
    start: Start,
    settings: ServiceSettings,
    options: ServerOptions,
    first: Launch | None,
) -> None:
    """When it returns or raises, the event loop cancels the supervision, which ends the engine."""
    supervisor = Supervisor(start, options, first)
    with processes.loading_for_good():
        supervision = await supervisor.start()
    http = _HttpServer(EngineService(supervisor.client, settings, start))
    supervision.add_done_callback(lambda _: setattr(http, "should_exit", True))
    await http.serve([listener])
    if supervision.done():
        supervision.result()


class _HttpServer(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            make_app(service),
            http=Connection.with_timeout(service.settings.read_timeout_s),
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            backlog=BACKLOG,
            timeout_graceful_shutdown=DRAIN_TIMEOUT_S,
        )
        super().__init__(config)
        self.model_name = service.settings.names[0]
        # After a second Ctrl-C, uvicorn would log a traceback for each request that it cancels.
        logging.getLogger("uvicorn.error").addFilter(lambda _: not self.force_exit)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """As uvicorn's, except that the signal is not raised again once the server has drained."""
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        gc.freeze()  # full collections would otherwise pause every stream
        for listener in sockets or ():
            host, port = listener.getsockname()[:2]
            host = f"[{host}]" if ":" in host else host
            log.info("Serving %s on http://%s:%d", self.model_name, host, port)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Any requests left end before the engine does, or they would count as its failures."""
        await super().shutdown(sockets)
        for connection in list(self.server_state.connections):
            connection.transport.abort()  # or uvicorn answers a cancelled request with a bare 500
        for task in self.server_state.tasks:
            task.cancel()
        await asyncio.gather(*self.server_state.tasks, return_exceptions=True)
