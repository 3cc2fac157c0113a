"""The `mlc-paged` command. Each subcommand imports only what it needs."""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

import tyro

from mlc_paged import processes
from mlc_paged.arguments import parse, reporting, with_positional_model
from mlc_paged.errors import UserError
from mlc_paged.options import DEFAULT_MODEL, BuildOptions, ChatOptions, EngineOptions, ServerOptions
from mlc_paged.server.launch import Launch, launched_early
from mlc_paged.target import opencl
from mlc_paged.version import version


@dataclass(frozen=True, kw_only=True)
class BuildCommand(BuildOptions):
    """Compile a Hugging Face checkpoint into an artifact, and print its folder."""

    model: str = DEFAULT_MODEL
    """A Hugging Face id or a checkpoint folder. Given an artifact, compiles its library again."""


@dataclass(frozen=True, kw_only=True)
class ServeCommand:
    """Serve a model through OpenAI's and Anthropic's APIs."""

    model: tyro.conf.Positional[str]
    """An artifact, or a checkpoint folder or Hugging Face id to build first."""
    server: ServerOptions = field(default_factory=ServerOptions)
    engine: EngineOptions = field(default_factory=EngineOptions)
    chat: ChatOptions = field(default_factory=ChatOptions)
    build: BuildOptions = field(default_factory=BuildOptions)


@dataclass(frozen=True)
class FlagsCommand:
    """Print the compiler and linker flags for a C++ program that includes <mlc_paged.h>."""


def _build(argv: Sequence[str]) -> None:
    command = parse(BuildCommand, argv, "mlc-paged build")
    processes.hide_torch()
    from mlc_paged.compiler.build import build

    print(build(command.model, command))


def _serve(argv: Sequence[str]) -> None:
    command = parse(ServeCommand, with_positional_model(argv), "mlc-paged serve")
    processes.keep_blas_from_spinning()
    opencl.choose_device(command.build.opencl_device)  # before the engine's process starts
    if command.server.replicas:
        _run_server(command, None)
    else:
        with launched_early() as first:  # the two processes then import side by side
            _run_server(command, first)


def _run_server(command: ServeCommand, first: Launch | None) -> None:
    with processes.loading_for_good():
        from mlc_paged.resolve import resolve_models
        from mlc_paged.server.daemon import listen, serve
        from mlc_paged.server.link import Start
        from mlc_paged.text.chat.format import check_parsers

    check_parsers(command.chat)
    with listen(command.server) as listener:  # a busy port shows before any slow step
        on_cluster = command.server.ray_address is not None
        if command.server.replicas or on_cluster:
            _check_ray_can_serve(command)
            from mlc_paged.server.cluster import prepare_ray

            prepare_ray(command.server.ray_address)
        artifact, engine = resolve_models(
            command.model, command.build, command.engine, on_cluster=on_cluster
        )
        serve(listener, command.model, Start(artifact, engine, command.chat), command.server, first)


def _check_ray_can_serve(command: ServeCommand) -> None:
    from mlc_paged.resolve import device_of, num_ranks_of

    if command.server.replicas and device_of(command.model, command.build) == "opencl":
        raise UserError(
            "--replicas does not run with OpenCL, whose devices Ray cannot assign. Start a server "
            "for each device, with --opencl_device."
        )
    if num_ranks_of(command.model, command.build) == 1 and not command.server.replicas:
        raise UserError(
            "--ray_address needs --replicas or --tensor_parallel_size, which say what runs there."
        )


def _cxxflags(argv: Sequence[str]) -> None:
    parse(FlagsCommand, argv, "mlc-paged cxxflags")
    from mlc_paged.include import compiler_flags

    print(shlex.join(compiler_flags()))


def _batch(argv: Sequence[str]) -> None:
    from mlc_paged.batch.command import run

    run(argv)


def _chat(argv: Sequence[str]) -> None:
    from mlc_paged.terminal import run

    run(argv)


def _tune(argv: Sequence[str]) -> None:
    from mlc_paged.tuner.command import run

    run(argv)


COMMANDS = {
    "build": _build,
    "serve": _serve,
    "chat": _chat,
    "batch": _batch,
    "tune": _tune,
    "cxxflags": _cxxflags,
}


def main(argv: Sequence[str] | None = None) -> None:
    name, *rest = (sys.argv[1:] if argv is None else argv) or [""]
    usage = f"usage: mlc-paged {{{','.join(COMMANDS)}}} [--help] ..., or mlc-paged --version"
    with reporting():
        if name in ("-h", "--help"):
            print(usage)
        elif name in ("-v", "--version"):
            print(version())
        elif name in COMMANDS:
            COMMANDS[name](rest)
        else:
            raise UserError(f"Unknown command {name!r}. {usage}")
