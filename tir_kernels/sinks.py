"""Attention sinks: each head has a learned score for one more key, whose value is 0.

An online softmax starts as if it had seen that key: its maximum is the sink's score, and its sum of
weights is 1. Where a row's keys are shared out, only the first share starts so.
"""

import math

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr

from tir_kernels.layout import AttentionSpec
from tir_kernels.plan import NO_MAXIMUM


def sink_score(spec: AttentionSpec, sinks: Buffer, kv_head: Expr, row: Expr) -> Expr:
    """Of a task's row, for a softmax in base 2. It takes none of the scale of q·k."""
    score = sinks[kv_head * spec.group + row % spec.group] * math.log2(math.e)
    return T.max(score, NO_MAXIMUM)
