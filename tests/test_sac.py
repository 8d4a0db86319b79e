"""SAC against torch's own distributions and optimiser, and the tasks that it accepts."""

import copy

import numpy as np
import pytest
import torch
from helpers import CPU, series, train
from torch.distributions import Normal, TanhTransform, TransformedDistribution

import sac_lcr_mujoco as sac


def policy(output, noise):
    mean, log_std = output.chunk(2, dim=1)
    squash = TanhTransform(cache_size=1)
    action = squash(mean + log_std.exp() * noise)
    return action, TransformedDistribution(Normal(mean, log_std.exp()), squash).log_prob(action).sum(dim=1)


def test_log_probability_matches_torch_and_stays_finite():
    torch.manual_seed(0)
    output, noise = torch.rand(50, 6).double() * 4 - 2, torch.randn(50, 3).double()
    output[:2, :3] = torch.tensor([[20], [-20]])
    action, log_prob = sac.squashed_gaussian(output, noise)
    torch.testing.assert_close((action, log_prob[:, 0]), policy(output, noise))
    extreme = torch.tensor([[20.0, 20], [-20, -20], [20, -20], [-20, 20]], requires_grad=True)
    log_prob = sac.squashed_gaussian(extreme, torch.ones(4, 1))[1].sum()
    assert log_prob.isfinite()
    assert torch.autograd.grad(log_prob, extreme)[0].isfinite().all()


@pytest.mark.parametrize("autotune", [False, True])
def test_updates_equal_textbook_sac(autotune):
    torch.manual_seed(0)
    args = sac.Args(hidden_sizes=(16, 16), autotune=autotune, mixed_precision=False, tau=0.1, q_lr=0.01, alpha=0.3)
    agent = sac.Agent(args, sac.make_env(args), CPU).double()
    plain = copy.deepcopy(agent)
    optimizers = {
        "critics": torch.optim.Adam(plain.critics.parameters(), args.q_lr),
        "actor": torch.optim.Adam(plain.actor.parameters(), args.policy_lr),
        "alpha": torch.optim.Adam([plain.log_alpha], args.q_lr),
    }

    def descend(name, loss):
        optimizers[name].zero_grad()
        loss.backward()
        optimizers[name].step()

    def values(critics, obs, action):
        return torch.stack([critic(torch.cat([obs, action], dim=1))[:, 0] for critic in critics])

    for _ in range(5):
        obs, action, reward, next_obs, noise = (
            torch.randn(*s).double() for s in [(8, 11), (8, 3), (8,), (8, 11), (2, 8, 3)]
        )
        terminated, alpha = torch.arange(8) % 2, plain.log_alpha.exp().item()
        agent.update(torch.column_stack([obs, action, reward, next_obs, terminated]), noise)

        next_action, log_prob = policy(plain.actor(next_obs), noise[0])
        soft_value = values(plain.targets, next_obs, next_action).amin(dim=0) - alpha * log_prob
        target = torch.where(terminated == 1, reward, reward + 0.99 * soft_value).detach()
        descend("critics", ((values(plain.critics, obs, action) - target) ** 2).mean(dim=1).sum())
        action, log_prob = policy(plain.actor(obs), noise[1])
        descend("actor", (alpha * log_prob - values(plain.critics, obs, action).amin(dim=0)).mean())
        if autotune:
            descend("alpha", -plain.log_alpha * (log_prob.detach() - 3).mean())
        for old, new in zip(plain.targets.parameters(), plain.critics.parameters(), strict=True):
            old.data = 0.9 * old.data + 0.1 * new.data

    for key, value in plain.state_dict().items():
        if "optimizer" not in key:
            torch.testing.assert_close(agent.state_dict()[key], value)


def test_actions_are_rescaled_at_the_environment():
    env = sac.make_env(sac.Args(env_id="stub_envs:stub/Box-v0"))
    rescaled = [env.env.action(np.array(action)).tolist() for action in ([-1, -1], [0, 0.5], [1, 1])]
    assert rescaled == [[0, -3], [0.5, 3], [1, 5]]


@pytest.mark.parametrize("version", ["v4", "v5"])
@pytest.mark.parametrize("task", ["Hopper", "Walker2d", "HalfCheetah", "Ant", "Humanoid", "HumanoidStandup"])
def test_the_papers_tasks_train_through_an_lcr_call(task, version, tmp_path):
    table = train("sac_lcr_mujoco", tmp_path, f"--env-id {task}-{version} --total-timesteps 41")
    assert 40 in series(table, "lcr/loss_after")
    assert 40 in series(table, "losses/actor_loss")
