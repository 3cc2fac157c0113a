"""What transformers computes."""

import functools

import torch
import transformers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@functools.lru_cache(maxsize=2)
def load(folder, dtype="float32"):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=getattr(torch, dtype)
    ).to(DEVICE)


@torch.no_grad()
def logits(folder, tokens, dtype="float32"):
    return (
        load(folder, dtype)(torch.tensor([list(tokens)], device=DEVICE))
        .logits[0]
        .float()
        .cpu()
        .numpy()
    )


def logprobs(folder, tokens):
    return torch.from_numpy(logits(folder, tokens)).double().log_softmax(-1).numpy()


@functools.cache
def _greedy(folder, prompt, count, options):
    ids = torch.tensor([prompt], device=DEVICE)
    settings = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None, **dict(options)}
    return (
        load(folder)
        .generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, len(prompt) :]
        .tolist()
    )


def greedy(folder, prompt, count, **options):
    """Goes on past end tokens."""
    return _greedy(folder, tuple(map(int, prompt)), count, tuple(options.items()))
