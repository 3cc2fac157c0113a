"""Starts and stops the server."""

import contextlib
import gc
import logging
import os
import signal
import socket
from pathlib import Path

import uvicorn

from mlc_paged.artifact import Manifest
from mlc_paged.errors import UserError
from mlc_paged.options import EngineOptions, ServerOptions
from mlc_paged.server.app import EngineService, Service, make_app
from mlc_paged.server.client import EngineClient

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
    artifact: Path,
    engine: EngineOptions,
    options: ServerOptions,
) -> None:
    """`model` is what the user named, and `artifact` what that led to."""
    api_key = os.environ.get(API_KEY_VARIABLE) if options.api_key is None else options.api_key
    if api_key == "":
        raise UserError(
            f"The API key is empty. Set a key, or leave out --api_key and {API_KEY_VARIABLE}."
        )
    names = (
        [options.served_model_name]
        if options.served_model_name
        else [model, Manifest.read(artifact).model]
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    host, port = listener.getsockname()[:2]
    with contextlib.ExitStack() as stack:
        service: Service
        if options.replicas:
            from mlc_paged.server.cluster import deployed
            from mlc_paged.server.relay import ReplicaService

            handle = stack.enter_context(deployed(artifact, names, engine, options, port))
            service = ReplicaService(handle, names, api_key)
        else:
            client = EngineClient(artifact, engine, options.max_queue_size)
            stack.callback(client.close)
            client.wait_until_ready()
            service = EngineService(client, names, api_key)
        gc.freeze()
        app = make_app(service)
        config = uvicorn.Config(
            app,
            log_level="warning",
            access_log=False,
            backlog=BACKLOG,
            timeout_graceful_shutdown=DRAIN_TIMEOUT_S,
        )
        log.info("Serving %s on http://%s:%d", names[0], f"[{host}]" if ":" in host else host, port)
        with contextlib.suppress(KeyboardInterrupt):  # uvicorn drains, then raises the signal again
            uvicorn.Server(config).run([listener])
