"""The buffers that a step allocates, so that the engine can leave room for them and no more."""

import math
from typing import Any

import tvm
import tvm_ffi
from tvm import IRModule, relax, tirx

_MANY = 2**20  # of tokens or rows: so many that a size's rounding no longer shows in its slope


def plan_memory() -> tvm.transform.Pass:
    """Gives each tensor a buffer, which a later tensor of the same size takes over."""
    passes = relax.transform
    return tvm.transform.Sequential(
        [passes.RemovePurityChecking(), passes.StaticPlanBlockMemory(), passes.LowerAllocTensor()]
    )


def temporaries(function: relax.Function) -> list[dict[str, int]]:
    """Of a forward pass. Each has some fixed bytes, some for a token and some for a row of logits.

    All of them live until the function returns. A sequence counts as a row.
    """
    (planned,) = plan_memory()(IRModule({"main": function})).functions.values()
    allocate = tvm.ir.Op.get("relax.memory.alloc_storage")
    calls = (binding.value for block in planned.body.blocks for binding in block.bindings)
    return [
        _as_linear(call.args[0].values[0])
        for call in calls
        if isinstance(call, relax.Call) and call.op.same_as(allocate)
    ]


def _as_linear(size: Any) -> dict[str, int]:
    def evaluate(*, tokens: int, rows: int) -> int:
        values = {"tokens": tokens, "seqs": rows, "rows": rows}
        known = tvm_ffi.structural_map(
            size, (tirx.Var, lambda var: tirx.const(values.get(var.name, 0), "int64"))
        )
        return int(tvm.sym.Analyzer().simplify(known))

    fixed = evaluate(tokens=0, rows=0)
    return {
        "fixed": fixed,
        "per_token": math.ceil((evaluate(tokens=_MANY, rows=0) - fixed) / _MANY),
        "per_row": math.ceil((evaluate(tokens=0, rows=_MANY) - fixed) / _MANY),
    }
