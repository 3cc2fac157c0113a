"""The artifacts that each release made with its `record.py`. Format version 1 is fd50836's."""

import shutil

from mlc_paged.artifact import Manifest, digest
from mlc_paged.compiler.build import build, code_key
from mlc_paged.options import BuildOptions
from tests.artifacts import edit_manifest
from tests.release.checkpoints import QWEN2
from tests.release.record import folder_of

FORMAT_1 = folder_of(1)
NAMES = {1: ("q0bf16", "q8f16_1", "q4bf16_1"), 2: ("fp8", "recurrent", "mxfp4", "gptq")}


def recompiled(machine, kind, format_version=1):
    """Kept with the other libraries, so that a GPU's can come from another machine."""
    name = f"{machine.target.device}-{kind}"
    folder = machine.folder / f"released-{format_version}-{name}-{code_key()}"
    with machine.lock(f"released-{name}"):
        if not list(folder.glob("*.so")):
            shutil.copytree(folder_of(format_version) / name, folder, dirs_exist_ok=True)
            build(str(folder), BuildOptions(target=machine.flag))
    machine.skip_unless_runnable()
    return folder


def with_library(cpu, root):
    """A format 1 artifact under its first name, with today's library in place of its own."""
    folder = root / "checkpoint-q0bf16-vllm-cpu"
    shutil.copytree(FORMAT_1 / "cpu-q0bf16", folder)
    upgraded = recompiled(cpu, "q0bf16")
    library = Manifest.read(upgraded).library
    shutil.copy(upgraded / library.file, folder)
    entry = {name: getattr(library, name) for name in ("key", "files", "arch", "tvm_version")}

    def adopt(manifest):
        manifest["library"].update(entry)
        manifest["source_key"] = digest(str(QWEN2.resolve()))

    edit_manifest(folder, adopt)
    return folder
