"""Activation functions, each written once in arithmetic that the calling kernel supplies."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Expr = Any  # of TIR


@dataclass(frozen=True, kw_only=True)
class Arithmetic:
    """The functions for which a kernel has faster or vector forms."""

    exp: Callable[[Expr], Expr]
    divide: Callable[[Expr, Expr], Expr] = operator.truediv


def silu(x: Expr, arithmetic: Arithmetic) -> Expr:
    return arithmetic.divide(x, 1.0 + arithmetic.exp(-x))


def gelu_tanh(x: Expr, arithmetic: Arithmetic) -> Expr:
    """x (1 + tanh u) / 2, which equals x / (1 + exp -2u)."""
    minus_2u = x * (1.0 + 0.044715 * x * x) * (-2 * math.sqrt(2 / math.pi))
    return arithmetic.divide(x, 1.0 + arithmetic.exp(minus_2u))


def sigmoid(x: Expr, arithmetic: Arithmetic) -> Expr:
    return 1.0 / (1.0 + arithmetic.exp(-x))


ACTIVATIONS: dict[str, Callable[[Expr, Arithmetic], Expr]] = {
    "silu": silu,
    "gelu_tanh": gelu_tanh,
    "sigmoid": sigmoid,
}


@dataclass(frozen=True, kw_only=True)
class ClampedSwiglu:
    """gate × sigmoid(alpha × gate) × (up + 1), with gate ≤ limit and |up| ≤ limit."""

    alpha: float
    limit: float


Gating = str | ClampedSwiglu  # a name stands for that activation of the gate, times up


def gated(gating: Gating, gate: Expr, up: Expr, arithmetic: Arithmetic) -> Expr:
    if isinstance(gating, str):
        return ACTIVATIONS[gating](gate, arithmetic) * up
    from tvm import tirx  # planning weights needs no compiler

    gate = tirx.min(gate, gating.limit)
    up = tirx.max(tirx.min(up, gating.limit), -gating.limit)
    return arithmetic.divide(gate, 1.0 + arithmetic.exp(-gating.alpha * gate)) * (up + 1.0)
