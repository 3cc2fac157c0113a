"""A small tokenizer for each format, and templates that have the traits of real ones."""

import functools
import shutil
from pathlib import Path

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from mlc_paged.options import ChatOptions
from mlc_paged.text.tokenizer import Tokenizer as ArtifactTokenizer
from tests.checkpoints import SCRATCH, TINY, SavedModel
from tests.text.kinds import checkpoint_with, converted

LISTS_TOOLS = "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}"
TURNS = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
# Like SmolLM3's, it lists the tools and passes over the calls in the history.
AGENT_TEMPLATE = (
    "{# <tool_call> #}" + LISTS_TOOLS + TURNS + "{% if add_generation_prompt %}<s>assistant: "
    "{% if enable_thinking is false %}<think></think>{% elif opens %}<think>{% endif %}{% endif %}"
)
SIGNS = {
    "hermes": "<tool_call>",
    "qwen3_xml": "<function= <parameter=",
    "llama3_json": 'ipython "parameters": ',
    "mistral": "[TOOL_CALLS] [ARGS]",
    "mistral_list": "[TOOL_CALLS]",
    "granite": "<|tool_call|>",
    "granite_3_1": "<|tool_call|> Knowledge Cutoff Date",
    "gemma4": "<|tool_call> <tool_call|>",
}
PLAIN_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SPECIAL_MARKERS = [
    *("[TOOL_CALLS]", "[ARGS]", "<|tool_call|>", "<|python_tag|>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>'),
]
THINK, END_THINK, CALL, END_CALL = range(247, 251)
END = 1


def backend_with(markers, special=SPECIAL_MARKERS):
    """A token for each byte that UTF-8 uses, which leaves TINY's vocabulary room for markers."""
    letters = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - set(map(chr, range(0xF5, 0x100))))
    vocabulary = {token: number for number, token in enumerate(["<s>", "</s>", *letters])}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    backend.add_tokens([AddedToken(text, special=text in special) for text in markers])
    return backend


@functools.cache
def _artifact(has_marker_tokens):
    markers = PLAIN_MARKERS + SPECIAL_MARKERS if has_marker_tokens else []
    checkpoint = checkpoint_with(backend_with(markers), eos_token="</s>", bos_token="<s>")
    return converted(checkpoint).artifact


@functools.cache
def tokenizer_with(template, has_marker_tokens=True, **options):
    options = ChatOptions(chat_template=template, **options)
    return ArtifactTokenizer(_artifact(has_marker_tokens), options)


def tokenizer_of(name, has_marker_tokens=True):
    template = AGENT_TEMPLATE.replace("<tool_call>", SIGNS[name])
    return tokenizer_with(template, has_marker_tokens)


@functools.cache
def tiny_agent():
    """TINY's weights, with markers and a template for tools and thinking."""
    folder = shutil.copytree(TINY.folder, Path(SCRATCH.name, "agent", TINY.name))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend_with(PLAIN_MARKERS),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=AGENT_TEMPLATE,
    ).save_pretrained(folder)
    return SavedModel(TINY.name, folder)


def tool(name, strict=False, **properties):
    """Those properties are required whose names do not end in an underscore."""
    parameters = {
        "type": "object",
        "properties": {key.rstrip("_"): schema for key, schema in properties.items()},
        "required": [key for key in properties if not key.endswith("_")],
    }
    return {
        "type": "function",
        "function": {"name": name, "parameters": parameters, "strict": strict},
    }
