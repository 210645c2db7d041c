"""The studies' figures."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from fedmocha.core.arrays import Array

Curves = Mapping[str, tuple[Array, Array]]

# Okabe and Ito's colours, which the colour-blind can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("-", "-", "--", "-.", ":", "--", "-.")


def error_plot(errors: Mapping[str, Array], measure: str) -> Figure:
    """Each split as a faint line across the models, under their means."""
    figure = Figure(figsize=(5, 3.6), layout="constrained")
    axes = figure.subplots()
    values = np.array(list(errors.values()))
    axes.plot(list(errors), values, ".-", color="0.75", linewidth=0.8)[0].set_label("one split")
    axes.plot(list(errors), values.mean(axis=1), "o", color=_COLOURS[0], label="mean")
    axes.set(ylabel=f"test {measure}", xmargin=0.2)
    axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def curve_plot(panels: Mapping[str, Curves], legend: str, floor: float) -> Figure:
    """Suboptimality on log scales, with a panel for each setting and a curve for each run."""
    figure = Figure(figsize=(1.2 + 3.2 * len(panels), 3.9), layout="constrained")
    grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, curves) in zip(grid, panels.items(), strict=True):
        for (label, (x, y)), colour, dash in zip(curves.items(), _COLOURS, _DASHES, strict=False):
            axes.loglog(x, np.maximum(y, floor), dash, color=colour, label=label)
        axes.set(title=title, xlabel="simulated seconds")
        axes.tick_params(which="minor", labelbottom=False)
        axes.grid(color="0.92")
        axes.spines[["top", "right"]].set_visible(False)
    grid[0].set_ylabel("relative primal suboptimality")
    lines, labels = grid[0].get_legend_handles_labels()
    figure.legend(
        lines, labels, title=legend, loc="outside lower center", ncols=len(labels), frameon=False
    )
    return figure
