"""The headline comparisons as a bar chart."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib import rcParams
from matplotlib.figure import Figure
from tables import Table

_SHOWN = ("zeroshard", "DDP", "FSDP2", "DeepSpeed", "transformers")


def _panel(axes: Any, values: dict[str, float], unit: str, digits: int) -> None:
    colours = ["#1f6feb" if name == "zeroshard" else "#9aa4af" for name in values]
    bars = axes.barh(list(values), list(values.values()), color=colours)
    axes.bar_label(bars, [f"{value:.{digits}f} {unit}" for value in values.values()], padding=3)
    axes.set(xlim=(0, 1.4 * max(values.values())), xticks=[])
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(tables: list[Table], heading: str, path: Path) -> None:
    rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(9, 0.4 + 1.45 * len(tables)), layout="constrained")
    figure.suptitle(f"{heading}. Shorter is better.")
    for table, (time, memory) in zip(tables, figure.subplots(len(tables), 2, squeeze=False)):
        sides = [side for side in table.sides if side.name in _SHOWN]
        _panel(time, {side.name: side.median for side in sides}, "s", 2)
        _panel(memory, {side.name: side.mib or 0 for side in sides}, "MiB", 0)
        time.set_title(table.title, loc="left", fontsize=10)
        memory.set_title("Peak memory of a rank", loc="left", fontsize=10)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
