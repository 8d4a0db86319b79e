"""DQN's update and schedules, and the rules of the two grid tasks."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import CPU, configure, over, series, spy, train
from minigrid.wrappers import FullyObsWrapper

import dqn_lcr_classic as classic
import dqn_lcr_minigrid as grid

LEFT, RIGHT, FORWARD = range(3)


def test_td_loss_equals_a_loop():
    torch.manual_seed(0)
    agent = classic.Agent(classic.Args(gamma=0.9), gym.make("CartPole-v1"), CPU)
    torch.nn.init.normal_(agent.target.head.weight)
    batch, errors = torch.randn(8, 11), []
    batch[:, 4], batch[:, 10] = torch.arange(8) % 2, torch.arange(8) // 4
    for row in batch:
        target = row[5] if row[10] else row[5] + 0.9 * agent.target(row[6:10]).max()
        errors.append((agent.network(row[:4])[int(row[4])] - target).item() ** 2)
    assert agent.update(batch)["losses/td_loss"].item() == pytest.approx(np.mean(errors), rel=1e-5)


def test_epsilon_falls_geometrically_to_its_end_in_the_last_episode(tmp_path):
    table = train(
        "dqn_lcr_classic", tmp_path, "--env-id stub_envs:stub/Discrete-v0 --total-episodes 4 --log-frequency 5"
    )
    assert series(table, "charts/epsilon") == pytest.approx({5: 1, 10: 0.1, 15: 0.01, 20: 0.001})


@over(["dqn_lcr_classic", "dqn_lcr_minigrid", "rainbow_lcr_atari"])
def test_target_copies_are_counted_in_steps_or_episodes(name, tmp_path, monkeypatch):
    script, args = configure(name)
    calls = spy(monkeypatch, script.Agent, "copy_target")
    steps = train(name, tmp_path)[-1][0]
    assert len(calls) == (args.total_episodes if "minigrid" in name else steps) // args.target_network_frequency >= 2
    (agent,) = calls[0]
    agent.copy_target()
    torch.testing.assert_close(agent.target.state_dict(), agent.network.state_dict())


def goal_of(env):
    ((x, y),) = np.argwhere(env.unwrapped.grid.encode()[:, :, 0] == grid.OBJECT_TO_IDX["goal"])
    return x, y


def test_a_random_goal_episode_worked_by_hand():
    env = grid.make_env(grid.Args())
    next(seed for seed in range(999) if env.reset(seed=seed) and goal_of(env) == (3, 2))
    # Face the top wall and bump into it, turn back, go two cells east and one south.
    steps = [env.step(action)[1:4] for action in (LEFT, FORWARD, RIGHT, FORWARD, FORWARD, RIGHT, FORWARD)]
    assert steps == [(-0.01, False, False)] * 6 + [(1, True, False)]
    assert env.action_space.n == 3


@pytest.mark.parametrize(("task", "limit"), [("RandomGoal-6x6", 144), ("FourRooms-7x7", 196), ("FourRooms-10x10", 400)])
def test_the_time_limit(task, limit):
    env = grid.make_env(grid.Args(env_id=f"MiniGrid-{task}-v0"))
    env.reset(seed=0)
    assert [env.step(LEFT)[1:4] for _ in range(limit)] == [(-0.01, False, t == limit - 1) for t in range(limit)]


def test_random_goal_draws_every_cell_but_the_start():
    env, goals = grid.make_env(grid.Args()), set()
    for seed in range(200):
        env.reset(seed=seed)
        assert (env.unwrapped.agent_pos, env.unwrapped.agent_dir) == ((1, 1), 0)
        goals.add(goal_of(env))
    assert goals == {(x, y) for x in range(1, 5) for y in range(1, 5)} - {(1, 1)}


def test_four_rooms_draws_doors_agent_and_goal():
    env = grid.make_env(grid.Args(env_id="MiniGrid-FourRooms-7x7-v0"))
    layouts, starts, goals = set(), set(), set()
    for seed in range(2000):
        env.reset(seed=seed)
        world = env.unwrapped
        walls = world.grid.encode()[:, :, 0] == grid.OBJECT_TO_IDX["wall"]
        assert [arm.sum() for arm in (walls[3, 1:3], walls[3, 4:6], walls[1:3, 3], walls[4:6, 3])] == [1] * 4
        assert walls.sum() == 24 + 5
        assert goal_of(env) != tuple(world.agent_pos)
        layouts.add(walls.tobytes()), starts.add((*world.agent_pos, world.agent_dir)), goals.add(goal_of(env))
    assert (len(layouts), len(starts), len(goals)) == (2**4, 24 * 4, 24)


@pytest.mark.parametrize("task", ["FourRooms-7x7", "DoorKey-5x5", "Dynamic-Obstacles-6x6", "DistShift1"])
def test_observations_equal_the_librarys(task):
    env_id, rng = f"MiniGrid-{task}-v0", np.random.default_rng(0)
    envs = [grid.make_env(grid.Args(env_id=env_id, observation=kind)) for kind in ("planes", "codes", "egocentric")]
    envs += [FullyObsWrapper(gym.make(env_id)), gym.make(env_id)]
    done = True
    for step in range(300):
        action = rng.integers(envs[0].action_space.n)
        results = [env.reset(seed=step) if done else env.step(action) for env in envs]
        done = not done and any(results[0][2:4])
        planes, codes, egocentric, full, view = (result[0] for result in results)
        assert (codes == full["image"]).all()
        assert (egocentric == view["image"]).all()
        world = envs[-1].unwrapped
        objects, colors, states = (np.eye(11)[world.grid.encode()[:, :, code]] for code in range(3))
        marks = (
            [objects[:, :, [2, 8]]] if "Rooms" in task else [objects[:, :, 2:10], colors[:, :, 1:6], states[:, :, 1:3]]
        )
        expected = np.pad(np.dstack(marks), [(0, 0), (0, 0), (0, 4)])
        expected[*world.agent_pos, world.agent_dir - 4] = 1
        assert planes in envs[0].observation_space
        assert (planes == expected).all()


@pytest.mark.parametrize(
    "extra", ["--observation codes", "--observation egocentric", "--env-id MiniGrid-DistShift1-v0"]
)
def test_encoding_distinct_states_gives_the_features_of_all(extra, tmp_path, monkeypatch):
    applied, updates = spy(monkeypatch, grid, "apply_lcr"), spy(monkeypatch, grid, "lcr_update")
    batches, latest = [], grid.ReplayBuffer.latest
    monkeypatch.setattr(grid.ReplayBuffer, "latest", lambda *args: batches.append(latest(*args)) or batches[-1])
    train("dqn_lcr_minigrid", tmp_path, f"--total-episodes 4 {extra}")
    torch.testing.assert_close(updates[-1][0](), applied[-1][0].network.features(batches[-1][0]))
