"""The statistics of a report. Every interval is at 95% and over seeds; one seed has none."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

from benchmark.curves import Run

Values = Sequence[float] | np.ndarray


def final(run: Run, tag: str, fraction: float) -> float:
    """The mean of the curve's points in the last `fraction` of the budget; NaN if it has none there."""
    x, values = np.array(run.curves[tag][run.axis]), np.array(run.curves[tag]["value"])
    late = values[x > round((1 - fraction) * run.budget, 6)]
    return float(late.mean()) if len(late) else np.nan


def area(run: Run, tag: str) -> float:
    """The area under the curve divided by its length. A point stands for the stretch since the one before."""
    x = np.array(run.curves[tag][run.axis])
    return float(np.diff(x, prepend=0) @ run.curves[tag]["value"] / x[-1]) if x[-1] else np.nan


def standard_error(values: Values) -> Any:
    return stats.sem(values) if len(values) > 1 else np.nan * np.asarray(values)[0]


def interquartile_mean(values: Values) -> tuple[float, float, float]:
    """The mean without the lowest and highest quarter of the seeds, and its percentile bootstrap interval."""

    def statistic(sample: Values, axis: int = 0) -> Any:
        return stats.trim_mean(sample, 0.25, axis=axis)

    if len(values) < 2 or np.isnan(values).any():
        return float(np.mean(values)), np.nan, np.nan
    low, high = stats.bootstrap([values], statistic, method="percentile", rng=0).confidence_interval
    return statistic(values), low, high


def difference(values: Values, baseline: Values) -> tuple[float, float, float]:
    """The difference of the means, and Welch's interval: a bootstrap is too narrow with a few seeds."""
    gap = float(np.mean(values) - np.mean(baseline))
    if min(len(values), len(baseline)) < 2:
        return gap, np.nan, np.nan
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # all seeds may reach the same score
        low, high = stats.ttest_ind(values, baseline, equal_var=False).confidence_interval()
    return gap, low, high


def mean_curve(runs: list[Run], tag: str, axis: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """x, mean and standard error, over the stretch that every seed covers."""
    curves = [run.curves[tag] for run in runs]
    x = np.unique(np.concatenate([curve[axis] for curve in curves]))
    x = x[(x >= max(curve[axis][0] for curve in curves)) & (x <= min(curve[axis][-1] for curve in curves))]
    values = np.array([np.interp(x, curve[axis], curve["value"]) for curve in curves])
    return x, values.mean(axis=0), standard_error(values)
