"""Starts or joins Ray, and deploys the replicas. Ray is imported only inside these functions."""

import contextlib
import json
import logging
import math
import os
import re
import secrets
import socket
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import psutil

from mlc_paged import host
from mlc_paged.artifact import Manifest
from mlc_paged.errors import UserError
from mlc_paged.options import LARGE_GPU_MAX_SEQS, NGRAM, ServerOptions
from mlc_paged.server import ray_patches
from mlc_paged.server.app import ServiceSettings
from mlc_paged.server.link import Start

CONNECT_TIMEOUT_S = 10
# What a replica or a rank on the CPU reserves. It computes on its share of the node.
REPLICA_CPUS = 0.25
MAX_UNROUTED = 4096  # requests that may wait for a replica to come back

# Ray reads these when it is imported, and its processes inherit them.
_STAY_ON_THIS_MACHINE = {
    # Despite its name, on Linux too: take loopback for this machine's address and listen only
    # there. Ray would otherwise find an address by connecting a socket to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, workers would install packages
}
# Ray would wait for minutes on an address that is not a cluster of this machine.
_GIVE_UP_SOON = {
    "RAY_NUM_REDIS_GET_RETRIES": "1",
    "RAY_gcs_server_request_timeout_seconds": str(CONNECT_TIMEOUT_S),
}
_JOIN_HINT = (
    "Run the server on a node of the cluster, and give the HOST:PORT that `ray start` printed."
)

log = logging.getLogger(__name__)


def prepare_ray(address: str | None) -> None:
    """Imports Ray, and finds the faults that need no model."""
    if address is not None:
        try:
            parts = urlsplit(f"//{address}")
            if not (parts.hostname and parts.port and parts.netloc == address):
                raise ValueError("that is not HOST:PORT")
            socket.create_connection((parts.hostname, parts.port), CONNECT_TIMEOUT_S).close()
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot reach Ray at {address!r}: {error}. {_JOIN_HINT}") from None
        os.environ.update({**_GIVE_UP_SOON, **os.environ})
    else:  # Ray would keep a token of its own in the user's home
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.update(_STAY_ON_THIS_MACHINE)
    try:
        import ray.serve  # noqa: F401
    except ImportError as error:
        raise UserError(
            f"--replicas and --ray_address need Ray Serve ({str(error).splitlines()[0]}). "
            'Install the ray extra: pip install ".[ray]" in the mlc-paged checkout.'
        ) from None


def _init(address: str, **settings: Any) -> None:
    import ray

    with ray_patches.own_sigterm():
        ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL, **settings)


def _join(address: str) -> None:
    import ray

    try:
        _init(address)
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        cause = str(error.__cause__ or error).strip().splitlines()[-1]  # it can hold a traceback
        raise UserError(f"Cannot join Ray at {address} ({cause}). {_JOIN_HINT}") from None


def join_for_good(address: str) -> None:
    """As a job of its own, even in a process that a replica has started."""
    for name in ("RAY_JOB_ID", "RAY_RAYLET_PID"):
        os.environ.pop(name, None)
    os.environ.update({**_GIVE_UP_SOON, **os.environ, **_STAY_ON_THIS_MACHINE})
    _join(address)


def rank_resource(backend: str) -> tuple[str, float]:
    """What an unsharded replica, or one rank, takes of Ray's resources."""
    return ("CPU", REPLICA_CPUS) if backend == "cpu" else ("GPU", 1)


@contextlib.contextmanager
def local_ray(replicas: int, takes_gpu: bool) -> Iterator[None]:
    import ray

    try:
        with ray_patches.no_dashboard():
            _init(
                "local",
                include_dashboard=False,
                num_cpus=min(math.ceil(replicas * REPLICA_CPUS), host.num_cpus()),
                num_gpus=None if takes_gpu else 0,
                resources={"TPU": 0},  # a TPU is described by Google's metadata service
                object_store_memory=2**29,
            )
        yield
    finally:
        # Ray's agents and the engines would outlive it by some seconds.
        started = psutil.Process().children(recursive=True)
        ray.shutdown()
        for process in started:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@contextlib.contextmanager
def _joined_ray(address: str, name: str) -> Iterator[None]:
    """Leaves the cluster as it was."""
    import ray
    from ray import serve

    _join(address)
    before = serve.status()
    try:
        if name in before.applications:  # from a server that was killed
            serve.delete(name)
        yield
    finally:
        if before.proxies or set(serve.status().applications) - {name}:
            serve.delete(name)
        else:
            serve.shutdown()
        ray.shutdown()


def _count_nodes(replicas: int, resource: str, each: float) -> int:
    """Of those that can hold a replica. Without enough room, Ray would wait for ever."""
    import ray

    free = ray.available_resources().get(resource, 0)
    if free < replicas * each:
        raise UserError(
            f"--replicas {replicas} needs {replicas * each:g} of Ray's {resource}s, and {free:g} "
            "are free. Ask for fewer replicas, or give --ray_address of a larger cluster."
        )
    return sum(node["Alive"] and resource in node["Resources"] for node in ray.nodes())


@contextlib.contextmanager
def deployed(
    start: Start, settings: ServiceSettings, options: ServerOptions, port: int
) -> Iterator[Any]:
    """Gives the replicas' handle. Call `prepare_ray` first."""
    import ray
    from ray import serve
    from ray.serve.config import RequestRouterConfig

    from mlc_paged.server.replica import PrefixRouter, Replica

    replicas = options.replicas or 1
    engine = start.options
    recipe = Manifest.read(start.artifact).recipe
    takes_gpu = recipe.device != "cpu"
    num_ranks = recipe.tensor_parallel_size
    resource, amount = rank_resource(recipe.device)
    if engine.draft and engine.draft != NGRAM:
        engine = replace(engine, draft=os.path.abspath(engine.draft))
    adapters = [{"name": a.name, "path": a.path} for a in settings.adapters.values()]
    engine = replace(engine, lora_modules=tuple(map(json.dumps, adapters)))  # with absolute paths
    name = re.sub(r"[^\w.-]", "-", f"mlc-paged-{socket.gethostname()}-{options.host}-{port}")
    address = options.ray_address
    logging.getLogger("ray.serve").disabled = True
    with _joined_ray(address, name) if address else local_ray(replicas * num_ranks, takes_gpu):
        nodes = _count_nodes(replicas, resource, amount * num_ranks)
        if num_ranks > 1:  # each replica's engine places its ranks, and they hold the devices
            amount = 0
            start = replace(start, ray_address=ray.get_runtime_context().gcs_address)
        deployment = serve.deployment(
            Replica,
            num_replicas=replicas,
            ray_actor_options={"num_cpus": 0, f"num_{resource.lower()}s": amount},
            # Well above what an engine takes, so that its own limit is the one that answers 429.
            max_ongoing_requests=(engine.max_num_seqs or LARGE_GPU_MAX_SEQS)
            + options.max_queue_size
            + MAX_UNROUTED,
            max_queued_requests=MAX_UNROUTED,
            max_constructor_retry_count=1,  # of the first start. Later ones are always retried
            health_check_period_s=2,
            graceful_shutdown_wait_loop_s=0.2,
            logging_config={"enable_access_log": False},
            request_router_config=RequestRouterConfig(
                request_router_class=PrefixRouter,
                # One more sequence in a step costs a GPU little, and a CPU much.
                request_router_kwargs={"imbalanced_threshold": 8 if takes_gpu else 1},
            ),
        )
        on_node = math.ceil(replicas / nodes)
        application = deployment.bind(
            start=replace(start, artifact=start.artifact.absolute(), options=engine),
            settings=replace(settings, api_key=None, allowed_origins=()),  # the relay checks those
            options=replace(options, api_key=None),
            num_replicas=replicas,
            num_on_node=on_node,
        )
        log.info("Starting the replicas.")
        serve.start(proxy_location="Disabled")  # this process takes the requests
        try:
            handle = serve.run(application, name=name, route_prefix=None)
        except RuntimeError as error:
            failed = serve.status().applications[name].deployments.values()
            reports = "\n".join(status.message for status in failed)  # with tracebacks
            causes = re.findall(r"^[\w.]*Error: (.*)", reports, re.MULTILINE) or [reports or error]
            raise UserError(f"A replica could not start: {causes[-1]}") from None
        yield handle
