"""Read run folders into compact per-seed curves, and write and read those as files."""

import copy
import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmark.jobs import digest, safe_name

FORMAT_VERSION = 1
POINTS = 200
TRAIN, EVAL = "charts/episodic_return", "eval/mean_return"
KEPT = r"charts/(episodic_return|success)|eval/.*|lcr/.*|atc/.*|losses/(q_values|qf1_values|alpha)"
NEUTRAL = {
    "seed",
    "run_dir",
    "device",
    "threads",
    "compile",
    "log_frequency",
    "checkpoint_frequency",
    "keep_checkpoint",
}
# A run that has the first setting but lacks the others ran with these values. They are no part of an arm's id.
IMPLIED: dict[str, Any] = {"lcr": {"lcr_variant": "paper"}, "lcr_states": {"lcr_spread": 0.0, "lcr_same_action": False}}


@dataclasses.dataclass
class Run:
    """One complete run: its config.json with the commit, and `curves[tag]` with lists step, episode and value."""

    source: Path
    config: dict[str, Any]
    curves: dict[str, dict[str, list]]

    def __post_init__(self) -> None:
        args = self.config["args"]
        self.seed, self.env_id = args["seed"], args["env_id"]
        self.axis, self.budget = budget_of(args)
        self.settings = {"script": self.config["script"]} | {k: v for k, v in args.items() if k not in NEUTRAL}
        implied = {k: v for first, others in IMPLIED.items() if first in args for k, v in others.items()}
        self.settings |= {k: args.get(k, v) for k, v in implied.items()}
        self.arm_id = digest(sorted(item for item in self.settings.items() if item not in implied.items()))
        for curve in self.curves.values():
            if not np.isfinite(np.array([curve["step"], curve["episode"], curve["value"]], float)).all():
                raise ValueError("a number is missing or not finite")

    def until(self, fraction: float) -> "Run":
        """The same run, as far as `fraction` of its budget."""
        early = copy.copy(self)
        early.budget, early.curves = round(fraction * self.budget), {}
        for tag, curve in self.curves.items():
            if points := sum(x <= early.budget for x in curve[self.axis]):
                early.curves[tag] = {name: column[:points] for name, column in curve.items()}
        return early

    def export(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        name = f"{safe_name(self.env_id)}__{safe_name(self.settings['exp_name'])}__{self.arm_id}__{self.seed}"
        args = self.config["args"] | {"run_dir": None}
        path = folder / f"{name}.curves.json"
        write_json(path, {"config": self.config | {"args": args}, "curves": self.curves})
        return path


def budget_of(args: dict[str, Any]) -> tuple[str, int]:
    return ("episode", args["total_episodes"]) if "total_episodes" in args else ("step", args["total_timesteps"])


def write_json(path: Path, record: dict[str, Any]) -> None:
    path.write_text(json.dumps({"format_version": FORMAT_VERSION} | record, separators=(",", ":")) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    record = json.loads(path.read_text())
    if record["format_version"] != FORMAT_VERSION:
        raise ValueError(f"unknown format version {record['format_version']}")
    return record


def read_folder(folder: Path) -> Run:
    """Average each tag within each of POINTS equal parts of the budget."""
    config = read_json(folder / "config.json")
    if (folder / "commit.txt").exists():
        config["commits"] = list(dict.fromkeys((folder / "commit.txt").read_text().split()))
    log = pd.read_csv(folder / "metrics.csv", dtype={"step": "int64", "tag": "category", "value": "float64"})
    if log.isna().any(axis=None) or not log.step.is_monotonic_increasing or log.duplicated(["step", "tag"]).any():
        raise ValueError("metrics.csv has broken, repeated or unordered rows")
    log["episode"] = np.searchsorted(log.step[log.tag == TRAIN], log.step, side="right")
    axis, budget = budget_of(config["args"])
    if log[axis].max() != budget:
        raise ValueError(f"metrics.csv ends at {axis} {log[axis].max()} of {budget}")
    log = log[log.tag.str.fullmatch(KEPT)]
    part = (log[axis] * POINTS - 1) // budget
    means = log.groupby([log.tag, part], observed=True).agg({"step": "last", "episode": "last", "value": "mean"})
    means["value"] = [float(f"{value:.6g}") for value in means.value]
    curves = {str(tag): rows.to_dict("list") for tag, rows in means.groupby(level=0, observed=True)}
    return Run(folder, config, curves)  # type: ignore[arg-type]


def read_runs(roots: list[Path]) -> tuple[list[Run], list[str]]:
    """The complete runs and exported curves in or among `roots`, and a note on each one that is left out."""
    runs: dict[tuple[str, int], Run] = {}
    notes = []
    for root in roots:
        folders = {path.parent for name in ("config.json", "metrics.csv", "log.txt") for path in root.rglob(name)}
        exports = [root] if root.is_file() else root.rglob("*.curves.json")
        for path in [*sorted(folders), *sorted(exports)]:
            try:
                if path.is_file():
                    record = read_json(path)
                    run = Run(path, record["config"], record["curves"])
                elif (path / "model.pt").exists():
                    run = read_folder(path)
                else:
                    notes.append(f"Left out, unfinished: {path}")
                    continue
            except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
                notes.append(f"Left out, damaged: {path} ({error!r})")
                continue
            first = runs.setdefault((run.arm_id, run.seed), run)
            if first is not run:
                notes.append(f"Left out, same settings and seed as {first.source}: {path}")
    return list(runs.values()), notes
