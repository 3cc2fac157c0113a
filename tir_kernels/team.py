"""Whole-row passes that read the same on both targets.

A team works through one row. On the GPU it is a block, and an expression holds one thread's
element. On the CPU it is one core, and an expression holds a vector of elements.
"""

import math
from collections.abc import Callable

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr

from tir_kernels.cpu import vectors
from tir_kernels.cuda import ptx

GPU_THREADS, CPU_LANES = 1024, 16
GPU_BATCH = 8  # loads that a thread has in flight
ROW_ALIGNMENT = 1024  # a row's length is a multiple of both

Term = Callable[[Expr, Expr], Expr]  # (values, their indices) -> what to fold
_FOLDS = {"sum": (0.0, lambda a, b: a + b), "max": (-math.inf, T.max), "min": (math.inf, T.min)}


@T.meta_class
class Team:
    def __init__(self, rows: Buffer, row: Expr, thread: Expr | None) -> None:
        """`thread` is None on the CPU."""
        self.rows, self.row, self.on_gpu = rows, T.int64(row), thread is not None
        self.length = T.int32(rows.ty.shape[1])
        self.member, self.size = (thread, GPU_THREADS) if self.on_gpu else (T.int32(0), 1)
        self.lanes = 1 if self.on_gpu else CPU_LANES
        self.exp2 = ptx.exp2 if self.on_gpu else vectors.exp2
        if self.on_gpu:
            self.exchange = T.alloc_shared((GPU_THREADS // 32,), "float32")

    def sync(self) -> None:
        if self.on_gpu:
            T.evaluate(T.cuda.cta_sync())

    def spread(self, value: Expr | float) -> Expr:
        """A scalar, in the form of the team's expressions."""
        return T.float32(value) if self.on_gpu else vectors.splat(value, self.lanes)

    def where(self, condition: Expr, value: Expr, otherwise: float) -> Expr:
        return T.Select(condition, value, self.spread(otherwise))

    def any(self, condition: Expr) -> Expr:
        """Whether the condition holds for an element of this expression."""
        return (
            condition
            if self.on_gpu
            else T.call_llvm_pure_intrin("bool", "llvm.vector.reduce.or", condition)
        )

    def accumulator(self, value: float) -> tuple[Buffer, Expr]:
        """A register with a value for each element of an expression, and its index."""
        register, whole = T.alloc_local((self.lanes,), "float32"), vectors.lanes(0, self.lanes)
        T.buffer_store(register, self.spread(value), [whole])
        return register, whole

    def each(
        self, count: Expr, load: Callable[[Expr], Expr], use: Callable[[Expr, Expr], None]
    ) -> None:
        """Calls `use(step, load(step))` for `count` steps."""
        if not self.on_gpu:
            with T.serial(0, count) as step:
                use(step, T.Bind(load(step)))
            return
        loaded = T.alloc_local((GPU_BATCH,), "float32")
        with T.serial(0, count, step=GPU_BATCH) as first:
            with T.unroll(0, GPU_BATCH) as i:
                T.buffer_store(loaded, load(T.min(first + i, count - 1)), [i])
            with T.unroll(0, GPU_BATCH) as i, T.If(first + i < count), T.Then():
                use(first + i, loaded[i])

    def _each_in_row(self, use: Callable[[Expr, Expr], None]) -> None:
        steps = self.length // (self.size * self.lanes)
        self.each(steps, lambda step: self.rows[self.row, self.at(step)[0]], use)

    def at(self, step: Expr) -> tuple[Expr, Expr]:
        """A step's place in a row, and the same as int32 values."""
        first = step * self.size * self.lanes + self.member
        return vectors.lanes(first, self.lanes), first if self.on_gpu else T.ramp(
            first, 1, self.lanes
        )

    def combine(self, kind: str, value: Expr) -> Expr:
        """Folds one expression over the team, and gives everyone the result."""
        if self.on_gpu:
            result = T.Bind(
                getattr(T.cuda, f"cta_{kind}")(value, GPU_THREADS // 32, self.exchange.ptr_to([0]))
            )
            self.sync()
            return result
        start = [T.float32(0)] if kind == "sum" else []
        name = "fadd" if kind == "sum" else f"f{kind}"
        return T.Bind(
            T.call_llvm_pure_intrin("float32", f"llvm.vector.reduce.{name}", *start, value)
        )

    def fold(self, *folds: tuple[str, Term]) -> list[Expr]:
        """Computes several sums, maxima or minima over the row in one pass."""
        registers = [self.accumulator(_FOLDS[kind][0]) for kind, _ in folds]

        def add(step: Expr, values: Expr) -> None:
            index = self.at(step)[1]
            for (kind, term), (register, whole) in zip(folds, registers, strict=True):
                T.buffer_store(
                    register, _FOLDS[kind][1](register[whole], term(values, index)), [whole]
                )

        self._each_in_row(add)
        return [
            self.combine(kind, r[whole])
            for (kind, _), (r, whole) in zip(folds, registers, strict=True)
        ]

    def argmax(self, term: Callable[[Expr, Expr, Expr, Expr], Expr]) -> tuple[Expr, Expr]:
        """The largest `term(values, indices, place, largest so far)`, and the first index with it.

        The index is -1 if every term is -inf.
        """
        (best, whole), (winner, _) = self.accumulator(-math.inf), self.accumulator(-1)

        def compare(step: Expr, values: Expr) -> None:
            place, index = self.at(step)
            score = T.Bind(term(values, index, place, best[whole]))
            T.buffer_store(
                winner,
                T.Select(score > best[whole], vectors.cast(index, "float32"), winner[whole]),
                [whole],
            )
            T.buffer_store(best, T.Select(score > best[whole], score, best[whole]), [whole])

        self._each_in_row(compare)
        peak = self.combine("max", best[whole])
        first = self.combine("min", self.where(best[whole] >= peak, winner[whole], math.inf))
        return peak, T.Bind(T.int32(first))
