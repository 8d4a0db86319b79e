"""Rainbow's parts against brute force, and its use of the emulator."""

import numpy as np
import pytest
import torch

import rainbow_lcr_atari as rainbow

CPU = torch.device("cpu")


def new_buffer(capacity, **options):
    return rainbow.ReplayBuffer(rainbow.Args(buffer_size=capacity, lcr=False, **options), CPU)


def play(buffer, rng, steps):
    """Fill `buffer` with random short games. Yields, after each step, the plain list of every step so far."""
    history, episode, done = [], -1, True
    for _ in range(steps):
        if done:
            episode += 1
            obs = np.stack([rng.integers(256, size=(84, 84), dtype=np.uint8)] * 4)
            buffer.add_frame(obs, episode)
        next_obs = np.concatenate([obs[1:], rng.integers(256, size=(1, 84, 84), dtype=np.uint8)])
        event = rng.choice(["none", "life", "over", "limit"], p=[0.7, 0.1, 0.1, 0.1])
        step = {"obs": obs, "action": rng.integers(9), "reward": rng.uniform(-1, 1), "next_obs": next_obs}
        step |= {"terminal": event in ("life", "over"), "episode": episode, "frame": buffer.added - 1}
        buffer.add(step["action"], step["reward"], next_obs, step["terminal"])
        history.append(step)
        obs, done = next_obs, event in ("over", "limit")
        yield history


def as_bytes(pixels):
    return (pixels * 255).round().byte().numpy()


@pytest.mark.parametrize(("capacity", "n_step"), [(8, 3), (23, 3), (23, 1), (23, 5), (200, 3)])
def test_stacks_and_n_step_returns_equal_a_plain_list(capacity, n_step):
    buffer = new_buffer(capacity, n_step=n_step, gamma=0.9)
    for history in play(buffer, np.random.default_rng(capacity + n_step), 90):
        # A step stays while the three frames before its own do.
        kept = [i for i, step in enumerate(history) if step["frame"] - 3 >= buffer.added - capacity]
        slots = np.array([history[i]["frame"] % capacity for i in kept])
        assert sorted(slots) == list(np.flatnonzero(buffer.priorities))
        obs, actions, returns, next_obs, discounts, _ = buffer.batch(slots, beta=1)
        for row, i in enumerate(kept):
            total, discount = 0, 1
            for step in history[i : i + n_step]:
                if step["episode"] != history[i]["episode"] or discount == 0:
                    break
                total, last = total + discount * step["reward"], step
                discount *= 0 if step["terminal"] else 0.9
            assert (as_bytes(obs[row]) == history[i]["obs"]).all()
            assert (as_bytes(next_obs[row]) == last["next_obs"]).all()
            assert actions[row] == history[i]["action"]
            assert (returns[row].item(), discounts[row].item()) == pytest.approx((total, discount), abs=1e-6)

        latest, episodes = buffer.latest(6)
        assert (as_bytes(latest) == np.stack([history[i]["obs"] for i in kept[-6:]])).all()
        assert episodes.tolist() == [history[i]["episode"] for i in kept[-6:]]


def test_draws_follow_the_priorities_and_weights_undo_them():
    buffer, rng = new_buffer(2500), np.random.default_rng(0)
    list(play(buffer, rng, 2600))
    slots = np.flatnonzero(buffer.priorities)
    losses = rng.uniform(0, 1, len(slots)) ** 2 * np.where(slots > 2000, 25, 1)
    buffer.prioritize(slots, torch.tensor(losses))
    expected = np.zeros(2500)
    expected[slots] = np.sqrt(losses + 1e-6) / np.sqrt(losses + 1e-6).sum()

    counts = np.bincount(np.concatenate([buffer.sample(32, rng) for _ in range(5000)]), minlength=2500)
    assert counts[expected == 0].sum() == 0
    mean = 160_000 * expected[slots]
    assert ((counts[slots] - mean) ** 2 / mean).mean() == pytest.approx(1, abs=0.15)  # χ² per degree of freedom

    drawn = buffer.sample(32, rng)
    weights = (len(slots) * expected[drawn]) ** -0.7
    np.testing.assert_allclose(buffer.batch(drawn, beta=0.7)[-1], weights / weights.max(), rtol=1e-5)

    newest = (buffer.added - 1) % 2500
    buffer.add(0, 0, np.zeros((4, 84, 84), np.uint8), False)
    assert buffer.priorities[newest] == pytest.approx(np.sqrt(losses.max()))


@pytest.mark.parametrize("draw", [0.0, 1 - 2**-53])
def test_extreme_draws_never_reach_an_empty_slot(draw):
    class Extreme:
        def random(self, shape):
            return np.full(shape, draw)

    buffer = new_buffer(5000)
    buffer.set_priorities(np.array([1030, 1031, 3500]), [0.1, 1e-9, 0.7])
    assert set(buffer.sample(32, Extreme())) <= {1030, 1031, 3500}


def test_projection_equals_a_loop_and_keeps_all_mass():
    rng, atoms = np.random.default_rng(0), np.linspace(-10, 10, 51)
    shifts = [(0, 1), (0.4, 1), (1, 0), (10, 0), (-30, 1), (30, 0.97), *rng.uniform(0, 1, (10, 2))]
    positions = np.array([reward + discount * atoms for reward, discount in shifts])
    probabilities = rng.dirichlet(np.ones(51), len(shifts))
    expected = np.zeros_like(probabilities)
    for (row, atom), position in np.ndenumerate(positions):
        index = (min(max(position, -10), 10) + 10) / 0.4
        below = min(int(index), 49)
        expected[row, below] += probabilities[row, atom] * (below + 1 - index)
        expected[row, below + 1] += probabilities[row, atom] * (index - below)
    projected = rainbow.project(*(torch.tensor(x).float() for x in (probabilities, positions, atoms)))
    np.testing.assert_allclose(projected, expected, atol=1e-5)
    np.testing.assert_allclose(projected.sum(dim=1), 1, atol=1e-5)


@pytest.mark.parametrize("rows", [1, 5])
def test_noisy_layer_equals_its_noisy_weight_matrix(rows):
    layer = rainbow.NoisyLinear(9, 4, rainbow.Args())
    assert layer.sigma.weight.unique().item() == pytest.approx(0.5 / 3)
    torch.nn.init.normal_(layer.sigma.weight)
    x, noise = torch.randn(rows, 9), torch.randn(13)
    weight = layer.mu.weight + layer.sigma.weight * torch.outer(noise[9:], noise[:9])
    outputs = layer(x, noise), x @ weight.T + layer.mu.bias + layer.sigma.bias * noise[9:]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), [*layer.parameters()]) for y in outputs))


def test_noise_is_the_signed_root_of_a_normal():
    args = rainbow.Args(hidden_size=16)
    noise = rainbow.Agent(args, rainbow.make_env(args), CPU).noise(np.random.default_rng(0), 20)
    normal = noise * noise.abs()
    assert [normal.mean(), normal.std(), normal.pow(4).mean()] == pytest.approx([0, 1, 3], abs=0.1)


def test_the_online_network_picks_the_action_that_the_target_values():
    args, rng = rainbow.Args(hidden_size=16), np.random.default_rng(0)
    agent = rainbow.Agent(args, rainbow.make_env(args), CPU)
    with torch.no_grad():  # the online network favours action 2, and the target action 1
        agent.network.advantage.mu.bias.view(4, 51)[2, -1] += 5
        agent.target.advantage.mu.bias.view(4, 51)[1, -1] += 5
    buffer = new_buffer(50)
    list(play(buffer, rng, 30))
    obs, action, returns, next_obs, discount, _ = buffer.batch(buffer.sample(8, rng), 1)
    action, weight, noise = action % 4, torch.rand(8), agent.noise(rng, 3)
    positions = returns[:, None] + discount[:, None] * agent.atoms
    target = rainbow.project(agent.target(next_obs, noise[0])[:, 2].exp(), positions, agent.atoms)
    expected = -(target * agent.network(obs, noise[2])[range(8), action]).sum(dim=1).detach()
    losses, metrics = agent.update([obs, action, returns, next_obs, discount, weight], noise)
    torch.testing.assert_close(losses, expected)
    torch.testing.assert_close(metrics["losses/td_loss"], (weight * expected).mean())


@pytest.mark.parametrize(("env_id", "sticky"), [("BreakoutNoFrameskip-v4", 0), ("ALE/Breakout-v5", 0.25)])
def test_a_step_is_four_frames_up_to_the_time_limit(env_id, sticky):
    env = rainbow.make_env(rainbow.Args(env_id=env_id, max_episode_steps=10))
    _, info = env.reset(seed=0)
    first = info["episode_frame_number"]
    assert 1 <= first <= 30
    assert env.unwrapped.ale.getFloat("repeat_action_probability") == sticky
    for step in range(1, 11):
        _, _, terminated, truncated, info = env.step(1)
        assert (info["episode_frame_number"], terminated, truncated) == (first + 4 * step, False, step == 10)


def test_training_stores_what_the_agent_saw_and_logs_whole_unclipped_games(tmp_path, monkeypatch):
    seen, buffers, act, add_frame = [], set(), rainbow.Agent.act, rainbow.ReplayBuffer.add_frame
    monkeypatch.setattr(rainbow.Agent, "act", lambda self, obs, *a, **k: seen.append(obs) or act(self, obs, *a, **k))
    monkeypatch.setattr(rainbow.ReplayBuffer, "add_frame", lambda self, *a: buffers.add(self) or add_frame(self, *a))
    options = {"total_timesteps": 900, "hidden_size": 8, "buffer_size": 1000, "eval_episodes": 0, "device": "cpu"}
    rainbow.train(rainbow.Args(env_id="MsPacmanNoFrameskip-v4", run_dir=tmp_path, **options))
    (buffer,) = buffers
    assert (as_bytes(buffer.latest(900)[0]) == np.stack(seen)).all()
    first_game = slice(0, np.argmax(buffer.episodes))
    assert buffer.terminals[first_game].sum() == 3  # lives
    assert buffer.rewards.max() == 1
    score = next(line for line in (tmp_path / "metrics.csv").read_text().split() if "episodic_return" in line)
    assert float(score.split(",")[2]) >= 10 * buffer.rewards[first_game].sum() > 0  # a pellet scores 10
