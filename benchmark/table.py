"""The tables of a report, as CSV and Markdown."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmark import stats
from benchmark.arms import Arm
from benchmark.curves import EVAL, TRAIN

METHOD = """Final is the mean over the last {:.0%} of the budget and Area the mean height of the curve, each ± its
standard error over seeds. IQM is the interquartile mean of Final with a 95% bootstrap interval, which is too narrow
below about 10 seeds. The differences are Final and Area minus the baseline's, with Welch's 95% interval."""
CALLS = {
    "lcr/feature_norm_ratio": "Feature norm, after ÷ before",
    "lcr/active_units": "Share of active units after",  # a dead φ has a norm ratio of 1, so read the two together
    "lcr/weight_sum": "Sum of W after",
    "lcr/q_before": "Mean Q before",
    "lcr/q_after": "Mean Q after",
}


def finals(arm: Arm, tag: str, fraction: float) -> list[float]:
    return [stats.final(run, tag, fraction) if tag in run.curves else np.nan for run in arm.runs]


def areas(arm: Arm, tag: str) -> list[float]:
    return [stats.area(run, tag) if tag in run.curves else np.nan for run in arm.runs]


def interval(name: str, numbers: Sequence[float]) -> dict[str, float]:
    return dict(zip([name, f"{name}_low", f"{name}_high"], numbers, strict=True))


def summarise(tasks: dict[str, list[Arm]], fraction: float) -> tuple[pd.DataFrame, list[str]]:
    """A row for each kind of return, task and arm, and a note on each comparison that is not like for like."""
    rows, notes = [], []
    for kind, tag in ("training", TRAIN), ("evaluation", EVAL):
        for env_id, arm in ((env_id, arm) for env_id, arms in tasks.items() for arm in arms):
            if not any(tag in run.curves for run in arm.runs):
                continue
            final, area = finals(arm, tag, fraction), areas(arm, tag)
            row: dict[str, Any] = {"return": kind, "task": env_id, "arm": arm.label, "seeds": len(final)}
            row |= {"budget": f"{arm.runs[0].budget:,} {arm.runs[0].axis}s"}
            row |= {"final": np.mean(final), "final_se": stats.standard_error(final)}
            row |= {"area": np.mean(area), "area_se": stats.standard_error(area)}
            row |= interval("iqm", stats.interquartile_mean(final))
            gap = stats.difference(final, finals(arm.baseline, tag, fraction) if arm.baseline else [np.nan])
            area_gap = stats.difference(area, areas(arm.baseline, tag) if arm.baseline else [np.nan])
            row |= {"baseline": arm.baseline.label if arm.baseline else ""}
            rows.append(row | interval("difference", gap) | interval("area_difference", area_gap))
            if np.isnan(final).any():
                notes.append(f"No final {kind} return: {env_id}, {arm.label}: a seed logged none that late")
            if arm.baseline and arm.seeds != arm.baseline.seeds:
                notes.append(f"Unequal seeds: {env_id}, {arm.label} has {arm.seeds}, its baseline {arm.baseline.seeds}")
            if arm.baseline and arm.runs[0].budget != arm.baseline.runs[0].budget:
                notes.append(f"Unequal budgets: {env_id}, {arm.label} and its baseline {arm.baseline.label}")
    return pd.DataFrame(rows), list(dict.fromkeys(notes))


def plain_text(text: str) -> str:
    """Escape what Markdown would read as markup. An underscore inside a word is not."""
    return re.sub(r"[\\|`*<>\[\]$~&]|(?<![^\W_])_|_(?![^\W_])", lambda match: "\\" + match[0], " ".join(text.split()))


def cell(value: float, *spread: float) -> str:
    if np.isnan(value):
        return ""
    numbers = [value] if np.isnan(spread).any() else [value, *spread]
    size = max(map(abs, numbers))
    digits = 0 if size >= 1000 else 1 if size >= 10 else 3
    return ["{}", "{} ± {}", "{} [{}, {}]"][len(numbers) - 1].format(*(f"{x:.{digits}f}" for x in numbers))


def mean_cell(values: Sequence[float]) -> str:
    return cell(float(np.mean(values)), stats.standard_error(values)) if len(values) else ""


def section(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    header, *body = (f"| {' | '.join(cells)} |" for cells in (columns, *rows))
    return ["", f"## {title}", "", header, "|---" * len(columns) + "|", *body] if body else []


def return_cells(row: Any) -> list[str]:
    cells = [plain_text(row.task), plain_text(row.arm), row.budget, str(row.seeds)]
    cells += [cell(row.final, row.final_se), cell(row.area, row.area_se)]
    cells += [cell(row.iqm, row.iqm_low, row.iqm_high), plain_text(row.baseline)]
    cells += [cell(row.difference, row.difference_low, row.difference_high)]
    return [*cells, cell(row.area_difference, row.area_difference_low, row.area_difference_high)]


def arm_cells(arm: Arm) -> list[str]:
    return [plain_text(arm.runs[0].env_id), plain_text(arm.label), str(len(arm.runs))]


def call_cells(arm: Arm) -> list[str]:
    cells = arm_cells(arm)
    for tag in CALLS:
        means = [np.mean(run.curves[tag]["value"]) for run in arm.runs if tag in run.curves]
        cells.append(mean_cell(means) + (f" (n={len(means)})" if 0 < len(means) < len(arm.runs) else ""))
    return cells


def markdown(table: pd.DataFrame, tasks: dict[str, list[Arm]], notes: list[str], fraction: float) -> str:
    lines = [METHOD.format(fraction)]
    columns = "Task", "Arm", "Budget", "Seeds", "Final", "Area", "IQM", "Baseline", "Difference", "Area difference"
    for kind, rows in table.groupby("return", sort=False):
        lines += section(f"{str(kind).capitalize()} return", columns, map(return_cells, rows.itertuples()))
    calls = [cells for arms in tasks.values() for cells in map(call_cells, arms) if any(cells[3:])]
    lines += section("The mean LCR call", ["Task", "Arm", "Seeds", *CALLS.values()], calls)
    if notes:
        lines += ["", "## Notes", "", *(f"- {plain_text(note)}" for note in notes)]
    return "\n".join(lines) + "\n"


def write_csv(table: pd.DataFrame, path: Path) -> None:
    table.replace(r"^([=+\-@])", r"'\1", regex=True).to_csv(path, index=False)  # a name must not become a formula
