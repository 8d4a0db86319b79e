"""Environments whose observation is (episode, step), so that a test can tell where any stored number came from."""

import gymnasium as gym
import numpy as np


class Counter(gym.Env):
    """Episodes of five steps, which end in turn by termination, by time limit, and by both at once."""

    def __init__(self, continuous, fault=None):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
        low, high = np.float32([0, -3]), np.float32([1, 5])
        self.action_space = gym.spaces.Box(low, high) if continuous else gym.spaces.Discrete(3, start=7)
        self.state, self.fault, self.steps = np.array([-1.0, 0.0]), fault, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[:] = self.state[0] + 1, 0
        return self.state, {}  # always the same array, as careless environments return

    def step(self, action):
        assert action in self.action_space
        self.steps += 1
        self.state[1] += 1
        fault = self.fault if self.steps == 33 else None
        reward = {"reward": np.nan, "loss": 1e30}.get(fault, 1.0)
        if fault == "observation":
            return self.state + np.inf, reward, False, False, {}
        last, ending = bool(self.state[1] == 5) and self.fault != "endless", self.state[0] % 3
        return self.state, reward, last and ending != 1, last and ending != 0, {}


for kind in ("Box", "Discrete"):
    for fault in (None, "reward", "observation", "loss", "endless"):
        options = {"continuous": kind == "Box", "fault": fault}
        gym.register(f"stub/{kind}{fault or ''}-v0", Counter, kwargs=options, disable_env_checker=True)
