"""Whatever a release offered is still there and unchanged. Additions pass."""

import json
import re
from pathlib import Path

from mlc_paged import LLM
from tests.checkpoints import TINY, artifact_for
from tests.release import surface
from tests.server.conftest import MODEL, serving

RELEASES = [json.loads(path.read_text()) for path in Path(__file__).parent.glob("surface-*.json")]


def lost(part, facts):
    released = {fact for release in RELEASES for fact in release[part]}
    assert released
    facts = set(facts)
    # The engine chooses this default, and the next test holds it to 0.1.0's.
    chosen = {re.sub(r"(max_num_seqs(=| defaults to ))None", r"\g<1>256", fact) for fact in facts}
    return sorted(released - facts - chosen)


def test_max_num_seqs_is_256_unless_a_gpu_has_memory_to_spare(machine):
    def default(**options):
        return LLM(artifact_for(machine, TINY), **options)._engine.scheduler.limits.max_seqs

    assert default(num_blocks=8) == default(gpu_memory_utilization=0.15) == 256


def test_commands_keep_their_flags_choices_and_defaults():
    assert lost("flags", surface.flags()) == []


def test_python_keeps_its_arguments_and_result_fields(cpu):
    assert lost("python", surface.python(artifact_for(cpu, TINY))) == []


def test_the_library_keeps_its_functions_and_metadata(cpu):
    assert lost("library", surface.library(artifact_for(cpu, TINY))) == []


def test_the_header_keeps_its_declarations():
    assert lost("header", surface.header()) == []


def test_the_server_keeps_its_routes_options_reply_fields_and_metrics(cpu):
    flags = ["--served_model_name", MODEL, "--num_blocks", 200]
    with serving(artifact_for(cpu, TINY), *flags) as server:
        assert lost("http", surface.http(server)) == []
