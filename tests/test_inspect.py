"""Saved agents: loading, video, t-SNE and the linear probe."""

import subprocess
import sys

import imageio.v2 as imageio
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, contents, every_script, over, series, train

from benchmark import features, probe
from benchmark.saved import SavedAgent


@every_script
def test_a_saved_agent_repeats_its_last_evaluation(name, tmp_path):
    flags = "--total-episodes 3" if "dqn" in name else "--total-timesteps 30"
    if "lcr" in name:  # a call falls due on the last step
        flags += " --lcr-batch-size 1 --lcr-learning-rate 0.01"
    table = train(name, tmp_path, flags)
    saved, step = SavedAgent(tmp_path), table[-1][0]
    again = saved.script.evaluate(saved.agent, saved.env, saved.args, step)
    assert again["eval/mean_return"] == series(table, "eval/mean_return")[step]
    walk = probe.random_walk(saved, 2, 3)
    assert len(walk.features) == len(walk.rewards) >= 2


@over(["sac_lcr_mujoco", "sac_lcr_robosuite", "dqn_lcr_minigrid", "rainbow_lcr_atari"])
def test_watch_records_a_video(name, tmp_path):
    train(name, tmp_path, "--total-episodes 1" if "dqn" in name else "--total-timesteps 21")
    command = [sys.executable, "-m", "benchmark.watch", tmp_path, "--episodes", "1", "--video", tmp_path / "a.mp4"]
    assert "eval/mean_return" in subprocess.check_output(command, cwd=ROOT, text=True)
    with imageio.get_reader(tmp_path / "a.mp4") as video:
        frames = [frame.std() for frame in video.iter_data()]
    assert len(frames) >= 2
    assert min(frames) > 5


def test_effective_rank_ignores_scale_and_offset():
    square = np.array([[1, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0]])
    assert probe.effective_rank(0.001 * square + 7) == pytest.approx(2)
    assert probe.effective_rank(square * [3, 1, 1]) == pytest.approx(0.75**-0.75 * 0.25**-0.25)
    assert probe.effective_rank(np.ones((4, 3))) == 0


def test_the_probe_finds_linear_rewards_and_cannot_memorise_episodes():
    rng, episodes = np.random.default_rng(0), np.arange(2000) // 50
    inputs, actions = rng.normal(size=(2000, 3)), rng.integers(2, size=2000)
    linear = probe.Walk(episodes, 1e-3 * inputs, actions, np.where(actions, inputs[:, 0], -inputs[:, 0]), True)
    assert probe.probe_error(linear, 30) < 0.001
    assert probe.probe_error(linear, 30, blind=True) > 0.8
    by_episode = probe.Walk(episodes, np.eye(40)[episodes], actions, (episodes % 2).astype(float), True)
    assert probe.probe_error(by_episode, 30) > 0.2


def test_the_probe_survives_a_unit_that_wakes_in_the_held_out_episodes():
    rng, episodes = np.random.default_rng(0), np.arange(2000) // 50
    inputs = rng.normal(size=(2000, 2))
    inputs[episodes < 30, 1] *= 1e-6
    walk = probe.Walk(episodes, inputs, np.zeros(2000), inputs[:, 0] + 0.1 * rng.normal(size=2000), True)
    assert probe.probe_error(walk, 30) < 0.02


def test_every_arm_is_shown_the_same_trajectories_and_is_redrawn_from_the_export(tmp_path):
    for arm in "lcr", "no-lcr":
        train("dqn_lcr_minigrid", tmp_path / arm, f"--{arm} --total-episodes 4 --lcr-learning-rate 0.01")
    one, other = (probe.random_walk(SavedAgent(tmp_path / arm), 20, 10) for arm in ("lcr", "no-lcr"))
    assert (one.actions == other.actions).all()
    assert (one.rewards == other.rewards).all()
    features.features([tmp_path], tmp_path / "out", episodes=20, max_steps=10, export=tmp_path / "kept")
    norms = pd.read_csv(tmp_path / "out" / "features.csv").set_index("arm").feature_norm
    assert norms["dqn_lcr"] == pytest.approx(np.linalg.norm(one.features, axis=1).mean())
    assert norms["dqn_lcr"] < norms["dqn"]
    assert len(list((tmp_path / "out").glob("*.png"))) == 2

    features.features([tmp_path / "kept"], tmp_path / "again", episodes=20, max_steps=10)
    first, again = (
        {name: data for name, data in contents(tmp_path / out).items() if not name.endswith(".pdf")}  # a PDF is dated
        for out in ("out", "again")
    )
    assert first == again
    with pytest.raises(SystemExit, match="measured with --episodes 20 --max-steps 10"):
        features.features([tmp_path / "kept"], tmp_path / "again")


def test_a_constant_reward_leaves_the_probes_table_empty(tmp_path):
    train("dqn_lcr_classic", tmp_path, "--total-episodes 2")
    features.features([tmp_path], tmp_path / "out", episodes=20, max_steps=10)
    assert (tmp_path / "out" / "features.md").read_text().endswith("| CartPole-v1 | dqn_lcr | 1 |  |  |\n")
