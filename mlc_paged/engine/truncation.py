"""What `truncate_prompt_tokens` does to a prompt."""

from mlc_paged.engine.params import SamplingParams

MAX_TRUNCATED = 2**17  # tokens of a text that is to be truncated


def prompt_limit(params: SamplingParams, max_length: int) -> int:
    """The most tokens that a prompt may have before it is truncated."""
    return max(max_length, MAX_TRUNCATED) if params.truncate_prompt_tokens else max_length


def truncated(prompt: list[int], params: SamplingParams, max_length: int) -> list[int]:
    count = params.truncate_prompt_tokens
    if count == -1:
        count = max(max_length - (params.max_tokens or 1), 1)
    return prompt[-count:] if count else prompt
