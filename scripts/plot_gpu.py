"""Draws the results of bench_attention.py and bench_model.py as shares of the peer's time."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from mlc_paged import arguments
from mlc_paged.errors import UserError
from tir_kernels.layout import BLOCK_SIZES


@dataclass(frozen=True)
class Arguments:
    """The benchmarks need FlashInfer and vLLM, so that their rows have a peer."""

    attention: Path
    """From bench_attention.py --output."""
    model: Path
    """From bench_model.py --output."""
    plot: Path = Path("gpu.png")


def draw(axes: Any, path: Path, unit: str) -> str:
    """Gives the name of the card."""
    report = json.loads(path.read_text())
    rows = [row for row in report["rows"] if f"peer_{unit}" in row]
    if not rows:
        raise UserError(f"{path} has no rows with a peer_{unit}.")
    if len({row.get("quantization") for row in rows}) > 1:
        rows = [row | {"case": f"{row['quantization']} {row['case']}"} for row in rows]
    cases = list(dict.fromkeys(row["case"] for row in rows))
    for side, cache in enumerate(BLOCK_SIZES):
        own = [row for row in rows if row["cache"] == cache]
        places = [cases.index(row["case"]) + 0.4 * side - 0.2 for row in own]
        ours, limits = (
            [row.get(name, float("nan")) / row[f"peer_{unit}"] for row in own]
            for name in (unit, f"limit_{unit}")
        )
        axes.barh(places, ours, 0.38, label=f"ours, {cache}")
        axes.plot(limits, places, "k|", markersize=8, label=None if side else "bandwidth limit")
    axes.axvline(1, color="firebrick", label="peer")
    axes.set_yticks(range(len(cases)), cases)
    axes.set(xlabel="time ÷ the peer's time", ylim=(len(cases) - 0.5, -0.5))
    return str(report["machine"])


def main(args: Arguments) -> None:
    figure = Figure(figsize=(10, 4.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.set_title(f"Attention against FlashInfer\n{draw(left, args.attention, 'us')}")
    right.set_title(f"Whole steps against vLLM\n{draw(right, args.model, 'ms')}")
    figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(args.plot, dpi=90)


if __name__ == "__main__":
    with arguments.reporting():
        main(arguments.parse(Arguments))
