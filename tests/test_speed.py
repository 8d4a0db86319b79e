"""The timing tools measure the work that they name. No test here depends on how fast anything is."""

import sys

import pytest
import torch
from helpers import spy

import dqn_lcr_classic
from benchmark import speed, speed_lcr


def test_the_plain_lcr_step_has_our_gradient():
    agent, buffer, args, step = speed_lcr.first_call(dqn_lcr_classic)
    assert step == args.lcr_batch_size
    obs, _, episodes = buffer.latest(args.lcr_batch_size)
    network, neighbors = agent.network, dqn_lcr_classic.neighbor_indices(episodes, args.lcr_neighbors)
    torch.manual_seed(0)
    speed_lcr.plain_step(network, obs, neighbors)
    torch.manual_seed(0)
    loss = dqn_lcr_classic.lcr_loss(network.features(obs), neighbors, torch.rand(args.lcr_neighbors))
    params = list(network.encoder.parameters())
    torch.testing.assert_close([param.grad for param in params], list(torch.autograd.grad(loss, params)))


@pytest.mark.skipif(sys.platform != "linux", reason="benchmark.speed needs Linux")
def test_a_timing_runs_the_script_and_ends_it(monkeypatch, capsys):
    script, flags, *rest = speed.CASES["dqn-cartpole"]
    monkeypatch.setitem(speed.CASES, "dqn-cartpole", (script, f"{flags} --no-compile", *rest))
    calls = spy(monkeypatch, speed, "clock")
    speed.speed(cases=("dqn-cartpole",), rounds=1, seconds=0.2)
    case, contender, rate, _, memory, ratio = capsys.readouterr().out.splitlines()[-1].split()
    assert (case, contender, float(ratio)) == ("dqn-cartpole", "ours", 1)
    assert float(rate) > 0 and float(memory) > 0
    assert [process.returncode for process, _ in calls] == [-9]

    monkeypatch.setitem(speed.CASES, "dqn-cartpole", (script, f"{flags} --gamma 2", *rest))
    with pytest.raises(SystemExit, match="--gamma must be"):
        speed.speed(cases=("dqn-cartpole",), rounds=1)
