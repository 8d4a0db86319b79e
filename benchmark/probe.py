"""Measure a saved agent's features on random episodes: their size, rank, t-SNE and next-reward probe."""

import dataclasses
from typing import Any

import gymnasium as gym
import numpy as np
from scipy.stats import entropy
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import RidgeCV
from sklearn.manifold import TSNE

from benchmark.saved import SavedAgent

TSNE_EPISODES = 20
PROBE_SHARES = 0.1, 0.2, 0.4, 0.75  # of the episodes, to fit on; the last quarter is held out


@dataclasses.dataclass
class Walk:
    """Steps of a random policy, a row each. Only `features` depends on the agent."""

    episodes: np.ndarray
    features: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    discrete: bool


def random_walk(saved: SavedAgent, episodes: int, max_steps: int) -> Walk:
    env, steps, features = saved.env, [], []
    env.action_space.seed(0)
    for episode in range(episodes):
        seen = [env.reset(seed=episode)[0]]
        for _ in range(max_steps):
            action = env.action_space.sample()
            obs, reward, terminated, truncated, _ = env.step(action)
            seen.append(obs)
            steps.append((episode, action, reward))
            if terminated or truncated:
                break
        features.append(saved.features(np.stack(seen[:-1])))
    numbers, actions, rewards = map(np.array, zip(*steps, strict=True))
    return Walk(numbers, np.concatenate(features), actions, rewards, isinstance(env.action_space, gym.spaces.Discrete))


def effective_rank(features: np.ndarray) -> float:
    """exp of the entropy of the centred features' singular values (Roy and Vetterli, 2007); 0 for constant ones."""
    spectrum = np.linalg.svd(features - features.mean(axis=0, dtype=float), compute_uv=False)
    return float(np.exp(entropy(spectrum))) if spectrum.max() > 1e-9 else 0.0


def probe_error(walk: Walk, fitted_episodes: int, blind: bool = False) -> float:
    """Held-out squared error of a ridge regression to the next reward, on rescaled features so that scale is
    no help. Discrete actions get a model each, and continuous ones are inputs. `blind` predicts the mean instead."""
    fit, held_out = walk.episodes < fitted_episodes, walk.episodes >= PROBE_SHARES[-1] * (walk.episodes[-1] + 1)
    # One scale for all units: a scale for each would blow up those that are almost silent in the fitted episodes.
    inputs = walk.features.astype(float) / (walk.features[fit].var(axis=0, dtype=float).mean() ** 0.5 or 1)
    inputs = inputs if walk.discrete else np.hstack([inputs, walk.actions])
    groups = walk.actions if walk.discrete else np.zeros(len(inputs))
    predictions = np.full(len(inputs), walk.rewards[fit].mean())
    for rows in (groups == value for value in np.unique(groups)):
        if (rows & fit).sum() > 1:
            model = DummyRegressor() if blind else RidgeCV(np.logspace(0, 6, 7))
            predictions[rows] = model.fit(inputs[rows & fit], walk.rewards[rows & fit]).predict(inputs[rows])
    return float(np.mean((predictions - walk.rewards)[held_out] ** 2))


def measure(walk: Walk, tsne: bool) -> dict[str, Any]:
    """Plain numbers and lists, from which every figure of `benchmark.features` is drawn."""
    shown = walk.features[walk.episodes < TSNE_EPISODES]
    sizes = [int(share * (walk.episodes[-1] + 1)) for share in PROBE_SHARES]
    record = {
        "feature_norm": float(np.linalg.norm(shown, axis=1).mean()),
        "effective_rank": effective_rank(shown),
        "fitted_episodes": sizes,
        "probe_error": [probe_error(walk, size) for size in sizes],
        "blind_error": [probe_error(walk, size, blind=True) for size in sizes],
    }
    if tsne:
        points = TSNE(perplexity=min(30, len(shown) - 1), init="random", random_state=0).fit_transform(shown)
        x, y = ([float(f"{value:.4g}") for value in axis] for axis in points.T)
        record["tsne"] = {"x": x, "y": y, "episode": walk.episodes[: len(shown)].tolist()}
    return record
