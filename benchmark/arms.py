"""Group runs into arms, name them, and find each arm's baseline and the sweeps among them."""

import dataclasses
import statistics
from collections import defaultdict
from typing import Any

from benchmark.curves import Run


@dataclasses.dataclass(eq=False)
class Arm:
    """The seeds of one task with one set of settings."""

    runs: list[Run]
    label: str = ""
    unusual: tuple[str, ...] = ()  # the settings in which it departs from most arms of its task
    baseline: "Arm | None" = None

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings

    @property
    def seeds(self) -> list[int]:
        return [run.seed for run in self.runs]


def is_auxiliary(key: str) -> bool:
    return key.startswith(("lcr", "atc"))


def is_plain(arm: Arm) -> bool:
    return arm.settings.get("lcr") is False


def same_agent(one: Arm, other: Arm) -> bool:
    """Do they agree on everything but the auxiliary loss?"""
    shared = (one.settings.keys() & other.settings.keys()) - {"script", "exp_name"}
    return all(one.settings[key] == other.settings[key] for key in shared if not is_auxiliary(key))


def name_arms(arms: list[Arm]) -> None:
    # A sweep of LCR's settings on one agent counts once, or that agent's settings would pass for the usual ones.
    agents = {repr([item for item in arm.settings.items() if not is_auxiliary(item[0])]): arm for arm in arms}
    for arm in arms:
        for key, value in arm.settings.items():
            rivals = [other for other in (arms if is_auxiliary(key) else agents.values()) if key in other.settings]
            if key in ("script", "lcr", "lcr_variant"):  # exp_name nearly always says as much
                rivals = [other for other in rivals if other.settings["exp_name"] == arm.settings["exp_name"]]
            elif is_auxiliary(key) and is_plain(arm):  # it uses none of them, so they only tell it from its like
                rivals = [other for other in rivals if is_plain(other)]
            if key != "exp_name" and statistics.multimode(str(other.settings[key]) for other in rivals) != [str(value)]:
                arm.unusual += (key,)
        arm.label = " ".join([arm.settings["exp_name"], *(f"{key}={arm.settings[key]}" for key in arm.unusual)])


def group(runs: list[Run], baseline: str | None = None) -> dict[str, list[Arm]]:
    """Each task's arms. The baseline is the arm labelled `baseline`, or else the same agent with --no-lcr."""
    by_arm: dict[str, list[Run]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: (run.env_id, run.seed)):
        by_arm[run.arm_id].append(run)
    tasks: dict[str, list[Arm]] = defaultdict(list)
    for seeds in by_arm.values():
        tasks[seeds[0].env_id].append(Arm(seeds))
    for arms in tasks.values():
        name_arms(arms)
        arms.sort(key=lambda arm: (not is_plain(arm), len(arm.unusual), arm.label))
        for arm in arms:
            plain = [other for other in arms if is_plain(other) and same_agent(arm, other)]
            candidates = [other for other in arms if other.label == baseline] if baseline else plain
            arm.baseline = candidates[0] if candidates and candidates[0] is not arm else None
    return dict(tasks)


def comparisons(arms: list[Arm]) -> list[list[Arm]]:
    """Each baseline with the arms that are compared with it. Arms in no comparison join the first."""
    baselines = [arm for arm in arms if any(other.baseline is arm for other in arms)]
    later = [[arm for arm in arms if baseline in (arm, arm.baseline)] for baseline in baselines[1:]]
    return [[arm for arm in arms if not any(arm in members for members in later)], *later]


def sweeps(arms: list[Arm]) -> list[tuple[str, list[Arm]]]:
    """Each set of three or more arms that differ in one number alone, in the order of that number."""
    found: dict[tuple[str, str], list[Arm]] = defaultdict(list)
    for arm in arms:
        for key, value in arm.settings.items():
            if type(value) in (int, float) and not key.startswith("total_"):
                rest = sorted(item for item in arm.settings.items() if item[0] not in (key, "exp_name"))
                found[key, repr(rest)].append(arm)
    return [
        (key, sorted(members, key=lambda arm: arm.settings[key]))
        for (key, _), members in sorted(found.items())
        if len({arm.settings[key] for arm in members}) >= 3
    ]
