"""The report's statistics against hand-worked values, and what it does with odd runs."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from benchmark import plots, stats
from benchmark.arms import comparisons, group, sweeps
from benchmark.curves import TRAIN, read_runs
from benchmark.report import report


def write_run(root, seed, returns, lengths=None, script="sac", **settings):
    """A complete run whose episodes have these returns, and last 10 steps or `lengths`."""
    steps = np.cumsum(lengths or [10] * len(returns))
    budget = {"total_episodes": len(returns)} if lengths else {"total_timesteps": int(steps[-1])}
    args = {"env_id": "Task-v0", "exp_name": "lcr", "lcr": True, "lcr_neighbors": 10, "alpha": 0.05, **budget}
    folder = root / f"run{len(list(root.glob('run*')))}"
    folder.mkdir(parents=True)
    args |= settings | {"seed": seed, "run_dir": str(folder), "threads": seed}
    (folder / "config.json").write_text(json.dumps({"format_version": 1, "script": script, "args": args}))
    lines = [f"{step},{TRAIN},{value}\n" for step, value in zip(steps, returns, strict=True)]
    (folder / "metrics.csv").write_text("".join(["step,tag,value\n", *lines]))
    (folder / "model.pt").touch()
    return folder


BASELINE = {"exp_name": "base", "lcr": False}


def test_the_table_equals_hand_worked_values_and_is_redrawn_from_the_export(tmp_path):
    for seed, (ours, theirs) in enumerate(zip([1, 2, 4, 13], [0, 1, 2, 1], strict=True)):
        write_run(tmp_path / "runs", seed, [0] * 18 + [ours - 1, ours + 1])
        write_run(tmp_path / "runs", seed, [theirs] * 20, **BASELINE)
    report([tmp_path / "runs"], tmp_path / "a", export=tmp_path / "curves")
    base, lcr = pd.read_csv(tmp_path / "a" / "table.csv").to_dict("records")
    assert (base["final"], base["area"], lcr["seeds"], lcr["baseline"]) == (1, 1, 4, "base")
    # The variances are 30 and 2/3, so the standard error of the difference is √(30/4 + 1/6) = 2.7689.
    # Welch's degrees of freedom are 3.133, where Student's t at 97.5% is 3.107.
    expected = {"final": 5, "final_se": (30 / 4) ** 0.5, "area": 0.5, "iqm": 3, "difference": 4}
    expected |= {"difference_low": 4 - 3.107 * 2.7689, "difference_high": 4 + 3.107 * 2.7689}
    # Three or four of four draws are the lowest seed with chance 13/256 > 2.5%, and the same holds for the highest.
    expected |= {"iqm_low": 1, "iqm_high": 13}
    # The areas' variances are 0.3 and 2/3: a standard error of 0.4916, 5.245 degrees of freedom and a t of 2.535.
    expected |= {"area_difference": -0.5, "area_difference_high": -0.5 + 2.535 * 0.4916}
    assert {key: lcr[key] for key in expected} == pytest.approx(expected, abs=0.005)

    shutil.rmtree(tmp_path / "runs")
    report([tmp_path / "curves"], tmp_path / "b")
    for name in "table.csv", "table.md", "training.png":
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()
    assert str(tmp_path) not in next((tmp_path / "curves").iterdir()).read_text()


def test_until_reports_the_start_of_each_run_and_exports_all_of_it(tmp_path):
    write_run(tmp_path / "runs", 1, range(40))
    report([tmp_path / "runs"], tmp_path / "half", export=tmp_path / "curves", until=0.5)
    report([tmp_path / "curves"], tmp_path / "whole")
    half, whole = (pd.read_csv(tmp_path / name / "table.csv").iloc[0] for name in ("half", "whole"))
    assert (half.final, half.area, whole.final, whole.area) == (18.5, 9.5, 37.5, 19.5)
    assert "| 200 steps |" in (tmp_path / "half" / "table.md").read_text()
    for until, message in (50_000, "--until must be"), (0.01, "no complete run with a return"):
        with pytest.raises(SystemExit, match=message):
            report([tmp_path / "runs"], tmp_path / "none", until=until)


def test_curves_average_episodes_and_stop_where_the_shortest_seed_does(tmp_path):
    write_run(tmp_path, 1, [0, 2, 4], lengths=[10, 10, 10])
    write_run(tmp_path, 2, [2, 6, 8], lengths=[20, 20, 20])
    runs, _ = read_runs([tmp_path])
    np.testing.assert_allclose(stats.mean_curve(runs, TRAIN, "episode"), [[1, 2, 3], [1, 4, 6], [1, 2, 2]])
    np.testing.assert_allclose(stats.mean_curve(runs, TRAIN, "step"), [[20, 30], [2, 4], [0, 0]])

    (long,), _ = read_runs([write_run(tmp_path, 3, range(1000))])
    assert long.curves[TRAIN]["value"] == list(range(2, 1000, 5))
    assert (stats.final(long, TRAIN, 0.1), stats.area(long, TRAIN)) == (949.5, 499.5)


def test_a_baseline_is_labelled_with_lcr_settings_only_to_tell_it_from_another(tmp_path):
    def labels():
        return [arm.label for arm in group(read_runs([tmp_path])[0])["Task-v0"]]

    write_run(tmp_path, 1, [1], **BASELINE)
    write_run(tmp_path, 1, [1], lcr_neighbors=2)
    assert labels() == ["base", "lcr lcr_neighbors=2"]
    write_run(tmp_path, 1, [1], lcr_neighbors=6, **BASELINE)
    assert labels() == ["base lcr_neighbors=10", "base lcr_neighbors=6", "lcr lcr_neighbors=2"]


def test_odd_runs_are_named_and_never_averaged(tmp_path):
    root = tmp_path / "runs"
    folders = [write_run(root, seed, [1 if seed < 2 else 999] * 20) for seed in range(8)]
    (folders[2] / "model.pt").unlink()
    (folders[3] / "config.json").write_text("{")
    for folder, (old, new) in zip(
        folders[4:], [(f"200,{TRAIN},999\n", ""), ("999", "nan"), ("999", "inf"), ("20,", "10,")], strict=True
    ):
        (folder / "metrics.csv").write_text((folder / "metrics.csv").read_text().replace(old, new, 1))
    twin = write_run(root, 1, [999] * 20)
    write_run(root, 0, [0] * 20, **BASELINE)
    write_run(root, 0, [999] * 30)
    report([root], tmp_path / "out")
    table = pd.read_csv(tmp_path / "out" / "table.csv").set_index("arm")
    assert table.final.to_dict() == {"base": 0, "lcr": 1, "lcr total_timesteps=300": 999}
    assert table.difference.notna().tolist() == [False, True, False]
    notes = (tmp_path / "out" / "table.md").read_text().split("## Notes")[1].replace("\\", "")
    assert f"unfinished: {folders[2]}" in notes
    assert all(f"damaged: {folder}" in notes for folder in folders[3:])
    assert f"same settings and seed as {folders[1]}: {twin}" in notes
    assert "Unequal seeds" in notes


def test_arms_baselines_and_sweeps(tmp_path):
    for settings in [BASELINE, BASELINE | {"alpha": 1}, {}, {"alpha": 1}, {"lcr_neighbors": 2}, {"lcr_neighbors": 20}]:
        write_run(tmp_path, 1, [0] * 20, **settings)
    write_run(tmp_path, 1, [0] * 20, script="mine")
    runs, _ = read_runs([tmp_path])
    (arms,) = group(runs).values()
    assert {arm.label: arm.baseline and arm.baseline.label for arm in arms} == {
        **{"base": None, "base alpha=1": None, "lcr alpha=1": "base alpha=1"},
        **dict.fromkeys(["lcr", "lcr script=mine", "lcr lcr_neighbors=2", "lcr lcr_neighbors=20"], "base"),
    }
    assert [(key, [arm.settings[key] for arm in found]) for key, found in sweeps(arms)] == [
        ("lcr_neighbors", [2, 10, 20])
    ]
    assert len(plots.headline(arms)) == 5
    report([tmp_path], tmp_path / "out", baseline="lcr")
    assert set(pd.read_csv(tmp_path / "out" / "table.csv").baseline.dropna()) == {"lcr"}
    assert (tmp_path / "out" / "sensitivity-Task-v0.pdf").read_bytes().startswith(b"%PDF")


def test_a_sweep_of_lcr_does_not_rename_the_agent_that_it_is_made_on(tmp_path):
    for view in "full", "near":
        write_run(tmp_path, 1, [0] * 20, view=view, **BASELINE)
        write_run(tmp_path, 1, [0] * 20, view=view)
    for neighbors in 2, 20:
        write_run(tmp_path, 1, [0] * 20, view="near", lcr_neighbors=neighbors)
    (arms,) = group(read_runs([tmp_path])[0]).values()
    assert [[arm.label for arm in members] for members in comparisons(plots.headline(arms))] == [
        ["base view=full", "lcr view=full"],
        ["base view=near", "lcr view=near"],
    ]


def test_the_mean_call_says_how_many_seeds_logged_it(tmp_path):
    logged = {"weight_sum": (1, 3), "q_after": (7, 8)}, {"weight_sum": (4, 4), "active_units": (0.5, 0)}
    for seed, calls in enumerate(logged):
        with (write_run(tmp_path, seed, [0] * 20) / "metrics.csv").open("r+") as log:
            header, *lines = log.readlines()
            early = [f"{step},lcr/{tag},{values[step - 1]}\n" for step in (1, 2) for tag, values in calls.items()]
            log.seek(0)
            log.writelines([header, *early, *lines])
    report([tmp_path], tmp_path / "out")
    row = "| Task-v0 | lcr | 2 |  | 0.250 (n=1) | 3.000 ± 1.000 |  | 7.500 (n=1) |"
    assert row in (tmp_path / "out" / "table.md").read_text()


def test_a_legend_keeps_a_long_name_whole_and_hides_nothing():
    name = "dqn_lcr observation=egocentric lcr_gradient_steps=500 lcr_learning_rate=0.001 (n=3)"
    figure, (plain, named) = plots.panels(2)
    for axes, label in (plain, "dqn"), (named, name):
        axes.plot([0, 1], label=label)
        axes.set_xlabel("Steps")
        plots.legend(axes)
    figure.draw_without_rendering()
    assert named.bbox.width > 0.4 * figure.bbox.width
    box = named.get_legend().get_window_extent()
    assert all(figure.bbox.contains(*corner) for corner in box.corners())
    assert not any(box.overlaps(part.get_window_extent()) for part in (named, named.xaxis.label, plain.get_legend()))
    assert named.get_legend().get_texts()[0].get_text().split() == name.split()


def test_many_arms_do_not_squeeze_a_panel(tmp_path):
    heights = []
    for arms in 1, 30:
        figure, grid = plots.panels(4)
        for axes in grid:
            axes.plot(np.eye(arms), label=[f"sac_lcr lcr_neighbors={k} (n=3)" for k in range(arms)])
            plots.legend(axes)
        plots.save(figure, tmp_path, "arms")
        heights.append(grid[0].get_position().height * figure.get_figheight())
    assert heights[1] == pytest.approx(heights[0], rel=0.1)


def test_an_arm_keeps_its_colour_in_a_panel_that_lacks_another(tmp_path, monkeypatch):
    for task, names in ("A-v0", "abcdefgh"), ("B-v0", "h"):
        write_run(tmp_path, 1, [0] * 20, env_id=task, **BASELINE)
        for name in names:
            write_run(tmp_path, 1, [0] * 20, env_id=task, exp_name=name)
        write_run(tmp_path, 1, [0] * 20, env_id=task, exp_name="z")
    figures = []
    monkeypatch.setattr(plots, "save", lambda figure, *_: figures.append(figure))
    plots.learning_curves(group(read_runs([tmp_path])[0]), None, tmp_path)
    full, sparse = ({line.get_label(): line.get_color() for line in axes.lines} for axes in figures[0].axes)
    assert len(set(full.values())) == 10
    assert sparse == {"base (n=1)": plots.RED, "h (n=1)": plots.BLUE, "z (n=1)": full["z (n=1)"]}


def test_names_stay_text(tmp_path):
    write_run(tmp_path, 1, [0] * 20, exp_name=r"=1|$\nope$ *x*", env_id="../up")
    report([tmp_path], tmp_path / "out")
    assert r"| =1\|\$\\nope\$ \*x\* |" in (tmp_path / "out" / "table.md").read_text()
    assert pd.read_csv(tmp_path / "out" / "table.csv").arm[0] == r"'=1|$\nope$ *x*"


def test_single_exports_pick_the_runs_to_report(tmp_path):
    for seed in 1, 2, 3:
        write_run(tmp_path / "runs", seed, [seed] * 20)
    report([tmp_path / "runs"], tmp_path / "all", export=tmp_path / "curves")
    report(sorted((tmp_path / "curves").glob("*__[23].curves.json")), tmp_path / "some")
    assert pd.read_csv(tmp_path / "some" / "table.csv")[["seeds", "final"]].values.tolist() == [[2, 2.5]]
    for wrong in tmp_path / "all" / "table.csv", tmp_path / "missing.curves.json":
        with pytest.raises(SystemExit, match="not a folder or"):
            report([tmp_path / "curves", wrong], tmp_path / "none")


def test_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="no complete run"):
        report([tmp_path], tmp_path / "out")
    assert not (tmp_path / "out").exists()
