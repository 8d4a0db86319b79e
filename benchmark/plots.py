"""The figures of a report. Lines are means over seeds, and bands and bars one standard error."""

import math
import textwrap
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from benchmark import stats
from benchmark.arms import Arm, comparisons, is_plain, sweeps
from benchmark.curves import EVAL, TRAIN
from benchmark.jobs import safe_name
from benchmark.table import finals

matplotlib.rcParams.update({"font.size": 9, "legend.fontsize": 8, "legend.edgecolor": "none", "pdf.fonttype": 42})
matplotlib.rcParams.update({"legend.handlelength": 1.2, "legend.handletextpad": 0.5, "legend.columnspacing": 1})
matplotlib.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "text.parse_math": False})
# Okabe and Ito's palette, which colour-blind readers can tell apart. As in the paper, the baseline is red and LCR blue.
RED, BLUE, *OTHERS = "#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"
DIAGNOSTICS = {
    "lcr/loss_before": "LCR loss before a call",
    "lcr/loss_after": "LCR loss after a call",
    "lcr/feature_norm_ratio": "Feature norm, after ÷ before",
    "lcr/weight_sum": "Sum of W after a call",
    "lcr/active_units": "Share of active units",
    "lcr/q_before": "Mean Q-value before a call",
    "lcr/q_after": "Mean Q-value after a call",
    "losses/q_values": "Mean Q-value in updates",
    "losses/qf1_values": "Mean Q-value in updates",
}


def panels(count: int, columns: int = 3) -> tuple[Figure, list[Axes]]:
    columns = min(count, 2 if count == 4 and columns == 3 else columns)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(3.8 * columns, 2.9 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def save(figure: Figure, out: Path, name: str) -> None:
    """The figure grows by its legends, so that many arms do not squeeze a panel flat."""
    heights = [box.get_window_extent().height for axes in figure.axes if (box := axes.get_legend())]
    rows = len({axes.get_position(original=True).y0 for axes in figure.axes})
    figure.set_figheight(figure.get_figheight() + rows * max(heights, default=0) / figure.dpi)
    out.mkdir(parents=True, exist_ok=True)
    for suffix in "png", "pdf":
        figure.savefig(out / f"{safe_name(name)}.{suffix}", dpi=160)


def colors(*groups: list[Arm]) -> dict[Arm, str]:
    """For the panels of one figure. Each has its red and blue arm, and another label keeps one colour in all."""
    chosen: dict[Arm, str] = {}
    for arms in groups:
        first = {BLUE: [arm for arm in arms if arm.settings.get("lcr")], RED: [arm for arm in arms if is_plain(arm)]}
        chosen |= {matches[0]: color for color, matches in first.items() if matches}
    rest = [arm for arms in groups for arm in arms if arm not in chosen]
    palette = cycle([*OTHERS, *map(to_hex, matplotlib.color_sequences["tab20b"])])
    by_label = dict(zip(dict.fromkeys(arm.label for arm in rest), palette, strict=False))
    return chosen | {arm: by_label[arm.label] for arm in rest}


def band(axes: Axes, x: Any, mean: np.ndarray, error: np.ndarray, color: Any, label: str) -> None:
    axes.plot(x, mean, color=color, label=label, linewidth=1.3, marker="o" if len(x) <= 12 else "", markersize=3)
    axes.fill_between(x, mean - error, mean + error, color=color, alpha=0.2, linewidth=0)


def legend(axes: Axes) -> None:
    """Below the panel, where it hides no curve."""
    labels = [textwrap.fill(str(line.get_label()), 40) for line in axes.lines]  # a wider legend squeezes its panel flat
    columns = 2 if all(len(label) <= 24 for label in labels) else 1
    axes.legend(axes.lines, labels, ncols=columns, loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=4)


def draw_curve(axes: Axes, arm: Arm, tag: str, axis: str | None, color: Any, label: str | None = None) -> None:
    axis = axis or arm.runs[0].axis
    if runs := [run for run in arm.runs if tag in run.curves]:
        band(axes, *stats.mean_curve(runs, tag, axis), color, f"{label or arm.label} (n={len(runs)})")
    axes.set_xlabel(f"{axis.capitalize()}s")
    axes.xaxis.set(major_locator=MaxNLocator(5, steps=[1, 2, 5, 10]), major_formatter=EngFormatter(sep=""))
    axes.grid(alpha=0.25, linewidth=0.5)


def headline(arms: list[Arm]) -> list[Arm]:
    """The arms without those that a sweep's own figure shows."""
    swept = {arm for key, members in sweeps(arms) for arm in members if key in arm.unusual}
    return [arm for arm in arms if arm not in swept] or arms


def logged(tag: str, arms: list[Arm]) -> bool:
    return any(tag in run.curves for arm in arms for run in arm.runs)


def learning_curves(tasks: dict[str, list[Arm]], axis: str | None, out: Path) -> None:
    for kind, tag in ("training", TRAIN), ("evaluation", EVAL):
        shown = [(env_id, members) for env_id, arms in tasks.items() for members in comparisons(headline(arms))]
        shown = [(env_id, arms) for env_id, arms in shown if logged(tag, arms)]
        if shown:
            figure, grid = panels(len(shown))
            color = colors(*(arms for _, arms in shown))
            for axes, (env_id, arms) in zip(grid, shown, strict=True):
                for arm in arms:
                    draw_curve(axes, arm, tag, axis, color[arm])
                axes.set(title=env_id, ylabel=f"{kind.capitalize()} return")
                legend(axes)
            save(figure, out, kind)


def sensitivity(env_id: str, arms: list[Arm], axis: str | None, fraction: float, out: Path) -> None:
    """For each swept setting, the final return above the learning curves."""
    found = sweeps(arms)
    if not found:
        return
    figure, grid = panels(2 * len(found), len(found))
    for top, bottom, (key, members) in zip(grid[: len(found)], grid[len(found) :], found, strict=True):
        values, scores = [f"{arm.settings[key]:g}" for arm in members], [finals(a, TRAIN, fraction) for a in members]
        means, errors = [np.mean(s) for s in scores], [stats.standard_error(s) for s in scores]
        top.errorbar(values, means, errors, fmt="o-", color=BLUE, capsize=3)
        top.set(xlabel=key, ylabel="Final training return")
        shades = matplotlib.colormaps["viridis"](np.linspace(0, 0.85, len(members)))
        for arm, shade, value in zip(members, shades, values, strict=True):
            draw_curve(bottom, arm, TRAIN, axis, shade, value)
        legend(bottom)  # the panel above names the setting and the baseline, so the values are enough
        if (baseline := members[0].baseline) and all(arm.baseline is baseline for arm in members):
            level = finals(baseline, TRAIN, fraction)
            mean, error = float(np.mean(level)), stats.standard_error(level)
            top.legend([top.axhline(mean, color=RED, linestyle="--", linewidth=1.3)], [baseline.label])
            top.axhspan(mean - error, mean + error, color=RED, alpha=0.15, linewidth=0)
            draw_curve(bottom, baseline, TRAIN, axis, RED)
        bottom.set(ylabel="Training return")
    figure.suptitle(env_id)
    save(figure, out, f"sensitivity-{env_id}")


def diagnostics(env_id: str, arms: list[Arm], axis: str | None, out: Path) -> None:
    arms = headline(arms)
    tags = [tag for tag in DIAGNOSTICS if logged(tag, arms)]
    if "lcr/loss_before" not in tags:
        return
    figure, grid = panels(len(tags), 4)
    for axes, tag in zip(grid, tags, strict=True):
        for arm in arms:
            draw_curve(axes, arm, tag, axis, colors(arms)[arm])
        axes.set(ylabel=DIAGNOSTICS[tag])
        if tag == "lcr/active_units":
            axes.set_ylim(0, 1.05)
        if tag == "lcr/q_after" and "lcr/q_before" in tags:
            axes.sharey(grid[tags.index("lcr/q_before")])
        legend(axes)
    figure.suptitle(env_id)
    save(figure, out, f"lcr-{env_id}")
