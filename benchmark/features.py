"""Look inside saved agents: the t-SNE of the paper's Figure 3, and the next-reward probe of its Figure 8.

python -m benchmark.features --runs-dir runs/minigrid --out figures/minigrid
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tyro

from benchmark import plots, probe, stats, table
from benchmark.arms import Arm, comparisons, group
from benchmark.curves import read_json, read_runs, write_json
from benchmark.saved import SavedAgent

Records = dict[Arm, list[dict[str, Any]]]  # what `probe.measure` gave for each seed


def beside(curves: Path) -> Path:
    return curves.with_name(curves.name.removesuffix(".curves.json") + ".features.json")


def collect(arm: Arm, episodes: int, max_steps: int, export: Path | None) -> Iterator[dict[str, Any]]:
    """Measure each seed's agent, or read what was exported from it."""
    for run in arm.runs:
        if run.source.is_dir():
            record = probe.measure(probe.random_walk(SavedAgent(run.source), episodes, max_steps), run is arm.runs[0])
            record |= {"episodes": episodes, "max_steps": max_steps}
        else:
            try:
                record = read_json(beside(run.source))
                asked = record["episodes"], record["max_steps"]
            except (ValueError, KeyError, TypeError) as error:
                sys.exit(f"error: {beside(run.source)} is damaged: {error!r}")
            if asked != (episodes, max_steps):
                sys.exit(f"error: {beside(run.source)} was measured with --episodes {asked[0]} --max-steps {asked[1]}")
        if export:
            write_json(beside(run.export(export)), record)
        yield record


def draw_tsne(env_id: str, arms: list[Arm], records: Records, out: Path) -> None:
    figure, grid = plots.panels(len(arms))
    for arm, axes in zip(arms, grid, strict=True):
        first = records[arm][0]
        if tsne := first.get("tsne"):
            axes.scatter(tsne["x"], tsne["y"], c=tsne["episode"], cmap="tab20", s=5, linewidths=0)
        axes.set(title=f"{arm.label}, seed {arm.seeds[0]}", xticks=[], yticks=[], frame_on=False)
        axes.set_xlabel(f"mean ‖φ‖ {first['feature_norm']:.3g}, effective rank {first['effective_rank']:.1f}")
    figure.suptitle(f"{env_id}: t-SNE of φ, a colour per trajectory")
    plots.save(figure, out, f"tsne-{env_id}")


def draw_probe(env_id: str, arms: list[Arm], records: Records, out: Path) -> None:
    figure, grid = plots.panels(len(comparisons(arms)))
    for members, axes in zip(comparisons(arms), grid, strict=True):
        sizes, blind = (records[members[0]][0][key] for key in ("fitted_episodes", "blind_error"))
        for arm, color in plots.colors(members).items():
            errors = np.array([record["probe_error"] for record in records[arm]])
            label = f"{arm.label} (n={len(errors)})"
            plots.band(axes, sizes, errors.mean(axis=0), stats.standard_error(errors), color, label)
        axes.plot(sizes, blind, color="grey", linestyle="--", linewidth=1, label="no features")
        axes.set(title=env_id, xlabel="Episodes fitted on", ylabel="Next-reward MSE, held-out episodes")
        axes.set_ylim(bottom=0)
        plots.legend(axes)
    plots.save(figure, out, f"probe-{env_id}")


def seed_rows(records: Records) -> Iterator[dict[str, Any]]:
    for arm, seeds in records.items():
        for run, record in zip(arm.runs, seeds, strict=True):
            row = {"task": run.env_id, "arm": arm.label, "seed": run.seed}
            row |= {key: record[key] for key in ("feature_norm", "effective_rank")}
            yield row | {key: record[key][-1] for key in ("probe_error", "blind_error")}


def relative_error(record: dict[str, Any], size: int) -> float:
    return record["probe_error"][size] / (record["blind_error"][size] or np.nan)  # a constant reward has no error


def markdown(records: Records) -> str:
    measures = {
        "Mean ‖φ‖": lambda record: record["feature_norm"],
        "Effective rank": lambda record: record["effective_rank"],
        "Probe error, fewest episodes": lambda record: relative_error(record, 0),
        "Probe error, most episodes": lambda record: relative_error(record, -1),
    }
    lines = ["Means ± standard errors over seeds; differences from the baseline have Welch's 95% interval."]
    lines += ["A probe's error is given as a share of the error without features."]
    for title, pick in measures.items():
        values, rows = {arm: list(map(pick, seeds)) for arm, seeds in records.items()}, []
        for arm, own in values.items():
            gap = stats.difference(own, values.get(arm.baseline, [np.nan]) if arm.baseline else [np.nan])
            rows.append([*table.arm_cells(arm), table.mean_cell(own), table.cell(*gap)])
        lines += table.section(title, ["Task", "Arm", "Seeds", "Mean", "Difference"], rows)
    return "\n".join(lines) + "\n"


def features(
    runs_dir: list[Path], out: Path, episodes: int = 200, max_steps: int = 200, export: Path | None = None
) -> None:
    """Write t-SNE and probe figures, features.md and features.csv, from the same random trajectories for every arm.

    Args:
        runs_dir: folders that hold run folders or exported measurements, at any depth
        out: folder for the figures and the tables
        episodes: random episodes for the probe; the t-SNE shows the first 20
        max_steps: most steps of each
        export: also write each run's measurements and curves to this folder
    """
    if episodes < probe.TSNE_EPISODES or max_steps < 1:
        sys.exit(f"error: --episodes must be at least {probe.TSNE_EPISODES}, and --max-steps at least 1")
    runs, notes = read_runs(runs_dir)
    tasks = group([run for run in runs if run.source.is_dir() or beside(run.source).exists()])
    if not tasks:
        sys.exit("\n".join([*notes, f"error: no saved agent in {', '.join(map(str, runs_dir))}"]))
    records: Records = {}
    for env_id, every_arm in tasks.items():
        arms = plots.headline(every_arm)
        records |= {arm: list(collect(arm, episodes, max_steps, export)) for arm in arms}
        draw_tsne(env_id, arms, records, out)
        draw_probe(env_id, arms, records, out)
    table.write_csv(pd.DataFrame(seed_rows(records)), out / "features.csv")
    (out / "features.md").write_text(markdown(records))
    print(markdown(records), *notes, sep="\n")


if __name__ == "__main__":
    tyro.cli(features)
