"""Turns what a user names as a model into an artifact, building it if need be."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from mlc_paged.artifact import Manifest, is_artifact, recompile_command
from mlc_paged.errors import UserError
from mlc_paged.options import NGRAM, BuildOptions, EngineOptions, check_options_match
from mlc_paged.precision import KEPT
from mlc_paged.target import Target, gpus_for_ranks, opencl


def num_ranks_of(model: str | os.PathLike[str], options: BuildOptions) -> int:
    """Before anything is built or loaded."""
    path = Path(model).expanduser()
    if is_artifact(path):
        return Manifest.read(path).recipe.tensor_parallel_size
    return options.num_ranks


def device_of(model: str | os.PathLike[str], options: BuildOptions) -> str:
    """Before anything is built or loaded."""
    path = Path(model).expanduser()
    if is_artifact(path):
        return Manifest.read(path).recipe.device
    return Target.parse(options.target).device


def _find_or_build(model: str | os.PathLike[str], options: BuildOptions) -> Path:
    path = Path(model).expanduser()
    if is_artifact(path):
        manifest = Manifest.read(path)
        check_options_match(path, manifest.recipe, options)
        opencl.warn_of_unused_choice(options.opencl_device, manifest.recipe.device)
        if options.tuning and manifest.library:
            from mlc_paged.compiler.tuning_file import read_tuning

            if (
                read_tuning(options.tuning, Target(manifest.library.arch))
                != manifest.library.tuning
            ):
                raise UserError(
                    f"{path} was built with another --tuning. Recompile it: "
                    f"{recompile_command(path)} --tuning FILE"
                )
        return path
    from mlc_paged.compiler.build import build

    return build(os.fspath(model), options, verify_weights=False)  # loading them does that


def resolve_models(
    model: str | os.PathLike[str],
    build: BuildOptions,
    engine: EngineOptions,
    *,
    on_cluster: bool = False,
) -> tuple[Path, EngineOptions]:
    """Builds what is not yet an artifact. Gives the model's, and options that name the draft's."""
    opencl.choose_device(build.opencl_device)
    if build.num_ranks > 1 and not (on_cluster or is_artifact(model)):  # before a long build
        gpus_for_ranks(Target.parse(build.target).device, build.num_ranks)
    if engine.load_format == "dummy" and not build.convert_weights_only:
        build = dataclasses.replace(build, build_model_only=True)
    if engine.lora_modules:
        build = dataclasses.replace(build, enable_lora=True)
    artifact = _find_or_build(model, build)
    if engine.draft and engine.draft != NGRAM and not is_artifact(engine.draft):
        recipe = Manifest.read(artifact).recipe
        alike: dict[str, Any] = {
            "target": recipe.device,
            "paged_kv_cache_type": recipe.paged_kv_cache_type,
            "revision": None,
            "tuning": None,
            "max_seq_len": None,
            "enable_lora": False,
            "tensor_parallel_size": None,  # every rank runs the whole draft
        }
        if recipe.quantization.startswith(KEPT):  # which says nothing of the draft's checkpoint
            alike["quantization"] = "auto"
        draft = _find_or_build(engine.draft, dataclasses.replace(build, **alike))
        engine = dataclasses.replace(engine, draft=str(draft))
    return artifact, engine
