"""Makes a release's tiny artifacts, and records their logits. Run it in that release's checkout:

    python -m tests.release.record build WORK     # needs no GPU
    python -m tests.release.record logits WORK

`build` leaves whole artifacts in WORK, and copies them here without their libraries. `logits` runs
those in WORK that this machine can run, so it is needed once on a CPU and once on an H100.
"""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np

from mlc_paged import CompiledModel
from mlc_paged.artifact import FORMAT_VERSION, Manifest
from mlc_paged.compiler.build import build
from mlc_paged.options import BuildOptions
from mlc_paged.target import Target
from tests.artifacts import edit_manifest
from tests.release.checkpoints import builds

TARGETS = {"cpu": "cpu", "cuda": "cuda:sm_90a"}
PROMPT = [(7 * i + 3) % 48 for i in range(20)]


def folder_of(format_version):
    return Path(__file__).with_name(f"format-{format_version}")


def logits_of(model):
    """[tokens, vocabulary], from a prefill of all but the last token and then a decode step."""
    cache = model.allocate_kv_cache(2)
    count = len(PROMPT) - 1
    places = range(count)
    table = [[0, 1]]
    from_nothing = from_prefill = None
    if model.state_elements:
        states = model.allocate_states(1)
        from_nothing = states, [-1], [-1] * (count - 1) + [0]
        from_prefill = states, [0], [0]
    first = model.evaluate_multi_query(
        PROMPT[:-1], places, [count], cache, places, table, [count], from_nothing
    )
    last = model.decode(PROMPT[-1:], [count], [count + 1], cache, [count], table, from_prefill)
    return np.concatenate([first, last])


def build_all(work, kept):
    for name, (checkpoint, options) in builds().items():
        for device, target in TARGETS.items():
            built = build(
                str(checkpoint), BuildOptions(**options, target=target, artifact_path=work)
            )
            whole = built.rename(work / f"{device}-{name}")
            edit_manifest(whole, lambda manifest: manifest.update(source=None))  # a local path
            shutil.copytree(whole, kept / whole.name, ignore=shutil.ignore_patterns("*.so"))


def record_logits(work, kept):
    for folder in sorted(work.iterdir()):
        if Target(Manifest.read(folder).library.arch).mismatch():
            continue
        model = CompiledModel(folder)
        path = kept / f"{folder.name}-logits.npy"
        if not path.exists():
            np.save(path, logits_of(model))
            print(path)
        if model.manifest.recipe.device == "cpu":
            step_inputs = json.dumps(model.metadata["engine"])
            (kept / f"{folder.name}-step-inputs.json").write_text(step_inputs + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["build", "logits"])
    parser.add_argument("work", type=Path)
    args = parser.parse_args()
    action = build_all if args.action == "build" else record_logits
    action(args.work.absolute(), folder_of(FORMAT_VERSION))
