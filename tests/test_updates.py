"""What every agent's update has in common: Adam, replay, precision and compilation."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT, configure, every_device, every_script, flags, over, rows, series, spy, train

import rainbow_lcr_atari as rainbow
import sac_lcr_mujoco as sac


def test_adam_and_clipping_equal_torch():
    torch.manual_seed(0)
    ours = [torch.randn(4, 3, requires_grad=True), torch.randn(3, requires_grad=True)]
    theirs = copy.deepcopy(ours)
    adam, reference = sac.Adam(ours, 0.01, eps=1e-4), torch.optim.Adam(theirs, 0.01, eps=1e-4)
    for _ in range(300):
        grads = [torch.randn_like(param) for param in ours]
        adam.step(rainbow.clip_norm(grads, 4))
        for param, grad in zip(theirs, grads, strict=True):
            param.grad = grad
        torch.nn.utils.clip_grad_norm_(theirs, 4)
        reference.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.skipif(not sac.Linear(1, 1, True).mixed, reason="this CPU has no native bfloat16")
def test_mixed_precision_is_exact_forward_and_close_backward():
    layer, x, upstream = sac.Linear(256, 128, True), torch.randn(64, 256, requires_grad=True), torch.randn(64, 128)
    mixed, exact = layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias)
    torch.testing.assert_close(mixed, exact)
    grads = [torch.autograd.grad(y, [x, *layer.parameters()], upstream) for y in (mixed, exact)]
    assert 0 < max((a - b).norm() / b.norm() for a, b in zip(*grads, strict=True)) < 0.005


@pytest.mark.parametrize(("name", "kind"), [("sac_lcr_mujoco", "Box"), ("dqn_lcr_classic", "Discrete")])
def test_replay_holds_true_transitions_and_bootstraps_through_time_limits(name, kind, tmp_path):
    table = train(name, tmp_path, f"--env-id stub_envs:stub/{kind}-v0 --buffer-size 42")
    stored = torch.load(tmp_path / "checkpoint.pt", weights_only=True)["buffer"]
    assert stored["added"] == table[-1][0] > 42
    for step in range(stored["added"] - 42, stored["added"]):
        row, (episode, t) = stored["rows"][step % 42].tolist(), divmod(step, 5)
        assert row[:2] + row[-4:] == [episode, t, 1, episode, t + 1, t == 4 and episode % 3 != 1]
        assert stored["episodes"][step % 42] == episode
    assert set(series(table, "charts/episodic_return").values()) == {5}


@every_script
def test_updates_happen_on_schedule_and_move_every_weight(name, tmp_path, monkeypatch):
    script, args = configure(name)
    calls = spy(monkeypatch, script.Agent, "update")
    steps = train(name, tmp_path)[-1][0]
    assert len(calls) == (steps - 20) // getattr(args, "train_frequency", 1)
    device = script.set_up_torch(args)
    initial = script.Agent(args, script.make_env(args), device).state_dict()
    model = torch.load(tmp_path / "model.pt", weights_only=True)
    assert set(model) == {key for key in initial if not any(x in key for x in ("target", "optimizer", "atoms"))}
    assert not [key for key in model if torch.equal(model[key], initial[key])]


@over(["sac_lcr_mujoco", "atc_baseline", "dqn_lcr_classic", "dqn_lcr_minigrid", "rainbow_lcr_atari"])
@every_device
def test_compiled_updates_are_one_graph_and_agree_with_eager_ones(name, device, tmp_path):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    short = f"--device {device} --log-frequency 1 --eval-episodes 0 "
    short += "--total-episodes 3" if "dqn" in name else "--total-timesteps 32"
    eager, compiled = (train(name, tmp_path / mode, f"{short} --{mode}") for mode in ("no-compile", "compile"))
    counters = torch._dynamo.utils.counters
    assert counters["stats"]["unique_graphs"] == counters["frames"]["ok"] == (2 if "atc" in name else 1)
    assert not counters["graph_break"]
    assert not counters["inductor"]["cudagraph_skips"]
    eager, compiled = ([row for row in table if row[0] <= 32] for table in (eager, compiled))
    assert [row[:2] for row in compiled] == [row[:2] for row in eager]
    assert any(tag.startswith("losses/") for _, tag, _ in eager)
    np.testing.assert_allclose([row[2] for row in compiled], [row[2] for row in eager], rtol=1e-3, atol=1e-4)


def test_the_default_works_without_a_compiler(tmp_path):
    name = "dqn_lcr_classic"
    env = os.environ | {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, ROOT / f"{name}.py", *flags(name), "--run-dir", tmp_path / "run"]
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert "runs eagerly" in result.stderr
    assert "Traceback" not in result.stderr
    assert rows(tmp_path / "run") == train(name, tmp_path / "eager")
