"""The table of a report, as CSV and Markdown."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmark import stats
from benchmark.arms import Arm
from benchmark.curves import EVAL, TRAIN

METHOD = """Final is the mean over the last {:.0%} of the budget and Area the mean height of the curve, each ± its
standard error over seeds. IQM is the interquartile mean of Final with a 95% bootstrap interval, which is too narrow
below about 10 seeds. Difference is Final minus the baseline's, with Welch's 95% interval."""


def finals(arm: Arm, tag: str, fraction: float) -> list[float]:
    return [stats.final(run, tag, fraction) if tag in run.curves else np.nan for run in arm.runs]


def summarise(tasks: dict[str, list[Arm]], fraction: float) -> tuple[pd.DataFrame, list[str]]:
    """A row for each kind of return, task and arm, and a note on each comparison that is not like for like."""
    rows, notes = [], []
    for kind, tag in ("training", TRAIN), ("evaluation", EVAL):
        for env_id, arm in ((env_id, arm) for env_id, arms in tasks.items() for arm in arms):
            if not any(tag in run.curves for run in arm.runs):
                continue
            final = finals(arm, tag, fraction)
            areas = [stats.area(run, tag) if tag in run.curves else np.nan for run in arm.runs]
            row: dict[str, Any] = {"return": kind, "task": env_id, "arm": arm.label, "seeds": len(final)}
            row |= {"budget": f"{arm.runs[0].budget:,} {arm.runs[0].axis}s"}
            row |= {"final": np.mean(final), "final_se": stats.standard_error(final)}
            row |= {"area": np.mean(areas), "area_se": stats.standard_error(areas)}
            row |= dict(zip(["iqm", "iqm_low", "iqm_high"], stats.interquartile_mean(final), strict=True))
            gap = stats.difference(final, finals(arm.baseline, tag, fraction)) if arm.baseline else [np.nan] * 3
            row |= {"baseline": arm.baseline.label if arm.baseline else ""}
            rows.append(row | dict(zip(["difference", "difference_low", "difference_high"], gap, strict=True)))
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


def markdown(table: pd.DataFrame, notes: list[str], fraction: float) -> str:
    lines = [METHOD.format(fraction)]
    for kind, rows in table.groupby("return", sort=False):
        lines += ["", f"## {str(kind).capitalize()} return", ""]
        lines += ["| Task | Arm | Budget | Seeds | Final | Area | IQM | Baseline | Difference |", "|---" * 9 + "|"]
        for _, row in rows.iterrows():
            cells = [plain_text(row.task), plain_text(row.arm), row.budget, str(row.seeds)]
            cells += [cell(row.final, row.final_se), cell(row.area, row.area_se)]
            cells += [cell(row.iqm, row.iqm_low, row.iqm_high), plain_text(row.baseline)]
            cells += [cell(row.difference, row.difference_low, row.difference_high)]
            lines.append(f"| {' | '.join(cells)} |")
    if notes:
        lines += ["", "## Notes", "", *(f"- {plain_text(note)}" for note in notes)]
    return "\n".join(lines) + "\n"


def write_csv(table: pd.DataFrame, path: Path) -> None:
    table.replace(r"^([=+\-@])", r"'\1", regex=True).to_csv(path, index=False)  # a name must not become a formula
