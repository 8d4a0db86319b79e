"""The LCR step against plain loops, and its place in training."""

import copy

import numpy as np
import pytest
import torch
from helpers import CPU, configure, every_lcr_script, over, series, spy, train

import sac_lcr_mujoco as sac


def plain_neighbors(episodes, k):
    table = []
    for now, episode in enumerate(episodes):
        own = [t for t, other in enumerate(episodes) if other == episode]
        window = [t for t in range(now - k // 2, now + (k + 1) // 2 + 1) if t != now]
        table.append([min(max(t, own[0]), own[-1]) for t in window])
    return table


def plain_loss(features, neighbors, weights):
    total = 0
    for now, row in enumerate(neighbors):
        mix = sum(weight * features[t] for weight, t in zip(weights, row, strict=True))
        total = total + ((mix - features[now]) ** 2).sum()
    return total / features.numel()


def test_neighbours_worked_by_hand():
    episodes = torch.tensor([4, 4, 4, 4, 5, 6, 6])
    expected = [[0, 1, 2], [0, 2, 3], [1, 3, 3], [2, 3, 3], [4, 4, 4], [5, 6, 6], [5, 6, 6]]
    assert sac.neighbor_indices(episodes, 3).tolist() == expected


@pytest.mark.parametrize("seed", range(24))
def test_loss_and_gradients_equal_a_float64_loop_on_a_wrapped_buffer(seed):
    rng, k = np.random.default_rng(seed), seed % 12 + 1
    buffer = sac.ReplayBuffer(31, sac.make_env(sac.Args(env_id="stub_envs:stub/Box-v0")), CPU)
    steps = [(episode, t) for episode in range(40) for t in range(rng.integers(1, 15))]
    for step in steps:
        buffer.add(np.array(step), np.zeros(2), 0, np.zeros(2), False, step[0])
    size = rng.integers(1, 32)
    obs, _, episodes = buffer.latest(size)
    assert obs.tolist() == [list(step) for step in steps[-size:]]

    neighbors = plain_neighbors([episode for episode, _ in steps[-size:]], k)
    assert sac.neighbor_indices(episodes, k).tolist() == neighbors
    exact = [torch.tensor(x, requires_grad=True) for x in (rng.normal(size=(size, 5)), rng.random(k))]
    expected = plain_loss(exact[0], neighbors, exact[1])
    expected = [expected, *torch.autograd.grad(expected, exact)]
    for dtype in torch.float64, torch.float32:
        features, weights = (x.detach().to(dtype).requires_grad_() for x in exact)
        loss = sac.lcr_loss(features, sac.neighbor_indices(episodes, k), weights)
        actual = [loss, *torch.autograd.grad(loss, [features, weights])]
        torch.testing.assert_close(actual, [x.to(dtype) for x in expected])


@pytest.mark.parametrize("scale_free", [False, True])
def test_a_call_equals_algorithm_1_and_keeps_w_non_negative(scale_free, monkeypatch):
    def loss():
        features = reference(states)
        if scale_free:
            return plain_loss(features, neighbors, weights / sum(weights)) / features.var(dim=0, correction=0).mean()
        return plain_loss(features, neighbors, weights)

    torch.manual_seed(0)
    states, encoder = torch.randn(30, 3), torch.nn.Sequential(torch.nn.Linear(3, 6), torch.nn.Tanh())
    neighbors, reference = sac.neighbor_indices(torch.arange(30) // 12, 6), copy.deepcopy(encoder)
    weights = torch.tensor(np.random.default_rng(0).random(6, np.float32), requires_grad=True)
    optimizer, before = torch.optim.Adam([weights, *reference.parameters()], 0.05), reference(states)
    loss_before = loss().item()
    for _ in range(10):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        weights.data = weights.data.relu()

    calls = spy(monkeypatch, sac, "lcr_loss")
    metrics = sac.lcr_update(
        lambda: encoder(states), encoder.parameters(), neighbors, 10, 0.05, np.random.default_rng(0), scale_free
    )
    torch.testing.assert_close(encoder.state_dict(), reference.state_dict())
    assert calls[-1][2].min() == 0  # the clip was reached, and held
    assert metrics == pytest.approx(
        {
            "lcr/loss_before": loss_before,
            "lcr/loss_after": loss().item(),
            "lcr/weight_sum": 1 if scale_free else weights.sum().item(),
            "lcr/feature_norm_ratio": (reference(states).norm() / before.norm()).item(),
            "lcr/active_units": 1,
            "lcr/learning_rate": 0.05,
        },
        rel=1e-4,
    )


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_a_scale_free_call_survives_features_without_variance(value):
    bias, neighbors = torch.full((4,), value, requires_grad=True), sac.neighbor_indices(torch.zeros(8), 2)
    metrics = sac.lcr_update(lambda: bias.repeat(8, 1), [bias], neighbors, 5, 1e-3, np.random.default_rng(0), True)
    assert np.isfinite(list(metrics.values())).all()
    assert bias.tolist() == pytest.approx([value] * 4, abs=0.01)


@every_lcr_script
def test_the_scale_free_variant_keeps_the_norm_that_the_papers_loses(name, tmp_path):
    extra = "--lcr-gradient-steps 30 --lcr-learning-rate " + ("0.02" if "classic" in name else "0.002")
    extra += " --total-episodes 6" if "dqn" in name else " --total-timesteps 41"
    tables = train(name, tmp_path / "paper", extra), train(name, tmp_path / "free", f"{extra} --lcr-variant scale-free")
    paper, free = ({tag: value for step, tag, value in table if step == 40} for table in tables)
    assert paper["lcr/feature_norm_ratio"] < 0.6 < free["lcr/feature_norm_ratio"]
    assert paper["lcr/weight_sum"] > free["lcr/weight_sum"] == pytest.approx(1)
    assert free["lcr/loss_after"] < free["lcr/loss_before"]


@every_lcr_script
def test_calls_come_on_schedule_and_change_the_encoders_alone(name, tmp_path, monkeypatch):
    script, _ = configure(name)
    apply_lcr, changes = script.apply_lcr, []

    def watched(agent, *args):
        before = copy.deepcopy(agent.state_dict())
        metrics = apply_lcr(agent, *args)
        changes.append({key for key, value in agent.state_dict().items() if not torch.equal(value, before[key])})
        assert changes[-1] == {key for key in before if ".encoder." in key and not key.startswith("target")}
        return metrics

    monkeypatch.setattr(script, "apply_lcr", watched)
    table = train(name, tmp_path / "lcr", "--learning-starts 40 --lcr-learning-rate 0.001")
    steps = range(80, table[-1][0], 40)  # none on the last step
    assert len(changes) == len(steps) >= 2
    assert series(table, "lcr/learning_rate") == {step: 0.001 * 0.5**call for call, step in enumerate(steps)}
    assert series(table, "lcr/loss_after")[80] < series(table, "lcr/loss_before")[80]

    baseline = train(name, tmp_path / "baseline", "--learning-starts 40 --no-lcr")
    table = [row for row in table if not row[1].startswith("lcr/")]
    assert [row for row in table if row[0] <= 80] == [row for row in baseline if row[0] <= 80]
    assert table != baseline


def plain_mean_q(agent, buffer, size):
    obs, *rest = buffer.latest(size)
    if hasattr(agent, "critics"):
        return sum(critic(torch.cat([obs, rest[0]], dim=1)).mean() for critic in agent.critics).item() / 2
    if hasattr(agent, "atoms"):
        values = agent.network(obs, 0 * agent.noise(np.random.default_rng())).exp() @ agent.atoms
    else:
        values = agent.network(obs)
    return np.mean([max(row) for row in values.tolist()])


@every_lcr_script
def test_a_call_logs_the_q_values_around_it(name, tmp_path, monkeypatch):
    script, _ = configure(name)
    apply_lcr, before, after = script.apply_lcr, {}, {}

    def watched(agent, buffer, args, step):
        before[step] = plain_mean_q(agent, buffer, args.lcr_batch_size)
        metrics = apply_lcr(agent, buffer, args, step)
        after[step] = plain_mean_q(agent, buffer, args.lcr_batch_size)
        return metrics

    monkeypatch.setattr(script, "apply_lcr", watched)
    table = train(name, tmp_path, "--lcr-learning-rate 0.01")
    assert series(table, "lcr/q_before") == pytest.approx(before, abs=1e-5)
    assert series(table, "lcr/q_after") == pytest.approx(after, abs=1e-5)
    assert before != pytest.approx(after, abs=1e-4)


@over(["sac_lcr_mujoco", "dqn_lcr_minigrid"])
def test_lcr_draws_nothing_from_the_training_generators(name, tmp_path):
    idle = train(name, tmp_path / "idle", "--lcr-learning-rate 0")
    assert [row for row in idle if not row[1].startswith("lcr/")] == train(name, tmp_path / "baseline", "--no-lcr")
