"""A tokenizer with Harmony's tokens, and a template that has the traits of gpt-oss's."""

import functools
import shutil
from pathlib import Path

import transformers

from mlc_paged.options import ChatOptions
from mlc_paged.text.chat.harmony.tokens import TOKENS
from mlc_paged.text.tokenizer import Tokenizer
from tests.chat.models import backend_with
from tests.checkpoints import SCRATCH, TINY, SavedModel
from tests.text.kinds import checkpoint_with, converted

IDS = {text: backend_with(TOKENS).token_to_id(text) for text in TOKENS}
# It reads one message of instructions, and can print an enum's default only if that is a string.
TEMPLATE = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}<|end|>"
    "{% if messages[0].role == 'system' and messages[0].content or tools %}"
    "<|start|>developer<|message|>{{ messages[0].content }}"
    "{% for tool in tools or [] %}[{{ tool.function.name }}{{ tool.function.description }}"
    "{% for p in tool.function.parameters.properties.values() if p.enum and p.default is defined %}"
    "{{ '=' + p.default }}{% endfor %}]{% endfor %}<|end|>{% endif %}"
    "{% for m in messages if m.role != 'system' %}"
    "<|start|>{{ m.role }}<|channel|>final<|message|>{{ m.content }}<|end|>{% endfor %}"
)


@functools.cache
def _artifact():
    """Its checkpoint names the wrong end token, and neither of the right ones."""
    backend = backend_with(TOKENS, special=TOKENS)
    return converted(checkpoint_with(backend, chat_template=TEMPLATE, eos_token="<|end|>")).artifact


@functools.cache
def harmony_tokenizer(**options):
    return Tokenizer(_artifact(), ChatOptions(**options))


@functools.cache
def tiny_harmony():
    """TINY's weights."""
    folder = shutil.copytree(TINY.folder, Path(SCRATCH.name, "harmony", TINY.name))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend_with(TOKENS, special=TOKENS),
        bos_token="<s>",
        eos_token="<|return|>",
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    return SavedModel(TINY.name, folder)
