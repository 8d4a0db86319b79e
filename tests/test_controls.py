"""The controls do what LCR does, less one thing each."""

import numpy as np
import pytest
import torch
from helpers import flags, over, rows, series, spy, train

import sac_lcr_mujoco as sac
from benchmark import controls
from benchmark.arms import group
from benchmark.curves import read_runs


def run(control, name, folder, extra=""):
    controls.main([control, name, *flags(name, f"--no-compile {extra}"), "--run-dir", str(folder)])
    return rows(folder)


def test_shuffling_keeps_the_states_and_the_weights_and_loses_time(monkeypatch):
    calls = spy(monkeypatch, sac, "lcr_loss")
    times = torch.arange(1000.0)[:, None].requires_grad_()
    rest = [times], sac.neighbor_indices(torch.zeros(1000), 2), 1, 0.0
    sac.lcr_update(lambda: times, *rest, np.random.default_rng(0))
    controls.shuffled(sac.lcr_update, lambda: times, *rest, np.random.default_rng(0))
    (*_, plain_weights), (features, neighbors, weights) = calls[0], calls[-1]
    assert torch.equal(weights, plain_weights)
    assert torch.equal(features.sort(dim=0).values, times)
    assert (features[neighbors[:, 0]] - features).abs().mean().item() == pytest.approx(1000 / 3, rel=0.1)


def test_shuffling_keeps_the_variant(tmp_path):
    table = run("shuffled", "sac_lcr_mujoco", tmp_path, "--lcr-variant scale-free --total-timesteps 41")
    assert series(table, "lcr/weight_sum") == {40: pytest.approx(1)}


@over(controls.SCRIPTS)
def test_shrinking_scales_the_features_by_lcrs_factor(name, tmp_path, monkeypatch):
    def checked(lcr_update, encode, *rest):
        before = encode().detach()
        metrics = controls.shrunk(lcr_update, encode, *rest)
        torch.testing.assert_close(encode(), metrics["lcr/feature_norm_ratio"] * before)
        return metrics

    monkeypatch.setitem(controls.CONTROLS, "shrunk", checked)
    extra = "--lcr-learning-rate 0.001 " + ("--total-episodes 4" if "dqn" in name else "--total-timesteps 41")
    ratio = series(run("shrunk", name, tmp_path / "control", extra), "lcr/feature_norm_ratio")[40]
    assert ratio == series(train(name, tmp_path / "lcr", extra), "lcr/feature_norm_ratio")[40] < 0.99


def test_a_control_is_an_arm_of_its_own_and_never_resumes_as_another(tmp_path):
    name = "sac_lcr_mujoco"
    tables = [run(control, name, tmp_path / control) for control in controls.CONTROLS]
    tables += [train(name, tmp_path / arm, f"--{arm}") for arm in ("lcr", "no-lcr")]
    assert len({series(table, "losses/qf_loss")[200] for table in tables}) == 4
    (arms,) = group(read_runs([tmp_path])[0]).values()
    assert [arm.label for arm in arms if arm.baseline is arms[0]] == ["sac_lcr", "sac_lcr_shrunk", "sac_lcr_shuffled"]
    with pytest.raises(SystemExit, match="other settings: exp_name=sac_lcr_shuffled"):
        run("shrunk", name, tmp_path / "shuffled")
    with pytest.raises(SystemExit, match="cannot take --no-lcr"):
        run("shrunk", name, tmp_path / "none", "--no-lcr")
    with pytest.raises(SystemExit, match="usage"):
        run("shrunk", "dqn_lcr_classic", tmp_path / "none")
