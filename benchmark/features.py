"""Look inside saved agents: the t-SNE of the paper's Figure 3, and the next-reward probe of its Figure 8.

python -m benchmark.features --runs-dir runs/minigrid --out figures/minigrid
"""

import dataclasses
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import tyro
from scipy.stats import entropy
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import RidgeCV
from sklearn.manifold import TSNE
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmark import plots, stats, table
from benchmark.arms import Arm, group
from benchmark.curves import read_runs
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
    """Held-out squared error of a ridge regression to the next reward, on standardised features so that scale is
    no help. Discrete actions get a model each, and continuous ones are inputs. `blind` predicts the mean instead."""
    fit, held_out = walk.episodes < fitted_episodes, walk.episodes >= PROBE_SHARES[-1] * (walk.episodes[-1] + 1)
    inputs = (walk.features if walk.discrete else np.hstack([walk.features, walk.actions])).astype(float)
    groups = walk.actions if walk.discrete else np.zeros(len(inputs))
    predictions = np.full(len(inputs), walk.rewards[fit].mean())
    for rows in (groups == value for value in np.unique(groups)):
        if (rows & fit).sum() > 1:
            model = DummyRegressor() if blind else make_pipeline(StandardScaler(), RidgeCV(np.logspace(0, 6, 7)))
            predictions[rows] = model.fit(inputs[rows & fit], walk.rewards[rows & fit]).predict(inputs[rows])
    return float(np.mean((predictions - walk.rewards)[held_out] ** 2))


def analyse(env_id: str, arms: list[Arm], episodes: int, max_steps: int, out: Path) -> list[dict]:
    (tsne_figure, grid), (probe_figure, (probe_axes,)) = plots.panels(len(arms)), plots.panels(1)
    sizes, rows = [int(share * episodes) for share in PROBE_SHARES], []
    for arm, axes in zip(arms, grid, strict=True):
        errors = []
        for run in arm.runs:
            walk = random_walk(SavedAgent(run.source), episodes, max_steps)
            shown = walk.features[walk.episodes < TSNE_EPISODES]
            norm, rank = np.linalg.norm(shown, axis=1).mean(), effective_rank(shown)
            errors.append([probe_error(walk, size) for size in sizes])
            blind = [probe_error(walk, size, blind=True) for size in sizes]
            row = {"task": env_id, "arm": arm.label, "seed": run.seed, "feature_norm": norm, "effective_rank": rank}
            rows.append(row | {"probe_error": errors[-1][-1], "blind_error": blind[-1]})
            if run is arm.runs[0]:
                tsne = TSNE(perplexity=min(30, len(shown) - 1), init="random", random_state=0)
                x, y = tsne.fit_transform(shown).T
                axes.scatter(x, y, c=walk.episodes[: len(shown)], cmap="tab20", s=5, linewidths=0)
                axes.set(title=f"{arm.label}, seed {run.seed}", xticks=[], yticks=[], frame_on=False)
                axes.set_xlabel(f"mean ‖φ‖ {norm:.3g}, effective rank {rank:.1f}")
        mean, error = np.mean(errors, axis=0), stats.standard_error(np.array(errors))
        plots.band(probe_axes, sizes, mean, error, plots.colors(arms)[arm], f"{arm.label} (n={len(errors)})")
    probe_axes.plot(sizes, blind, color="grey", linestyle="--", linewidth=1, label="no features")
    probe_axes.set(title=env_id, xlabel="Episodes fitted on", ylabel="Next-reward MSE, held-out episodes", yscale="log")
    plots.legend(probe_axes)
    tsne_figure.suptitle(f"{env_id}: t-SNE of φ, a colour per trajectory")
    plots.save(tsne_figure, out, f"tsne-{env_id}")
    plots.save(probe_figure, out, f"probe-{env_id}")
    return rows


def features(runs_dir: list[Path], out: Path, episodes: int = 200, max_steps: int = 200) -> None:
    """Write t-SNE and probe figures, and features.csv, from the same random trajectories for every arm.

    Args:
        runs_dir: folders that hold run folders, at any depth
        out: folder for the figures and the table
        episodes: random episodes for the probe; the t-SNE shows the first 20
        max_steps: most steps of each
    """
    if episodes < TSNE_EPISODES or max_steps < 1:
        sys.exit(f"error: --episodes must be at least {TSNE_EPISODES}, and --max-steps at least 1")
    runs, notes = read_runs(runs_dir)
    tasks = group([run for run in runs if run.source.is_dir()])
    if not tasks:
        sys.exit("\n".join([*notes, f"error: no saved agent in {', '.join(map(str, runs_dir))}"]))
    rows = [row for env, arms in tasks.items() for row in analyse(env, plots.headline(arms), episodes, max_steps, out)]
    table.write_csv(pd.DataFrame(rows), out / "features.csv")
    print(pd.DataFrame(rows).to_string(index=False), *notes, sep="\n")


if __name__ == "__main__":
    tyro.cli(features)
