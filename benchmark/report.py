"""Draw the figures and the table of the runs, or the exported curves, in some folders.

python -m benchmark.report --runs-dir runs/hopper --out figures/hopper
"""

import sys
from pathlib import Path
from typing import Literal

import tyro

from benchmark import plots, table
from benchmark.arms import group
from benchmark.curves import read_runs


def report(
    runs_dir: list[Path],
    out: Path,
    export: Path | None = None,
    x_axis: Literal["step", "episode"] | None = None,
    final_fraction: float = 0.1,
    baseline: str | None = None,
    until: float = 1.0,
) -> None:
    """Write learning curves, sensitivity plots, LCR diagnostics, table.md and table.csv.

    Args:
        runs_dir: folders that hold run folders or exported curves, at any depth, or single .curves.json files
        out: folder for the figures and the table
        export: also write each run's compact curves to this folder
        x_axis: the curves' axis (default: the one that the budget counts)
        final_fraction: the last part of the budget, over which the final return is averaged
        baseline: label of the arm to compare with (default: the same agent with --no-lcr)
        until: report only this first fraction of each run's budget; an export stays whole
    """
    for flag, fraction in ("--final-fraction", final_fraction), ("--until", until):
        if not 0 < fraction <= 1:
            sys.exit(f"error: {flag} must be above 0 and at most 1")
    for path in runs_dir:
        if not (path.is_dir() or path.is_file() and path.name.endswith(".curves.json")):
            sys.exit(f"error: {path} is not a folder or a .curves.json file")
    runs, notes = read_runs(runs_dir)
    tasks = group([run.until(until) for run in runs], baseline)
    summary, unequal = table.summarise(tasks, final_fraction)
    if summary.empty:
        sys.exit("\n".join([*notes, f"error: no complete run with a return in {', '.join(map(str, runs_dir))}"]))
    if baseline and baseline not in set(summary.arm):
        sys.exit(f"error: --baseline must be one of: {', '.join(summary.arm.unique())}")

    out.mkdir(parents=True, exist_ok=True)
    text = table.markdown(summary, tasks, notes + unequal, final_fraction)
    (out / "table.md").write_text(text)
    table.write_csv(summary, out / "table.csv")
    plots.learning_curves(tasks, x_axis, out)
    for env_id, arms in tasks.items():
        plots.sensitivity(env_id, arms, x_axis, final_fraction, out)
        plots.diagnostics(env_id, arms, x_axis, out)
    if export:
        for run in runs:
            run.export(export)
    print(f"{text}\nFigures are in {out}")


if __name__ == "__main__":
    tyro.cli(report)
