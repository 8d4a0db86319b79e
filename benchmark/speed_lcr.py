"""Time each script's LCR call, at its defaults, beside the plain version that encodes each state K + 1 times.

python -m benchmark.speed_lcr
"""

import importlib
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import tyro

SCRIPTS = "sac_lcr_mujoco", "sac_lcr_robosuite", "dqn_lcr_classic", "dqn_lcr_minigrid", "rainbow_lcr_atari"


class Reached(Exception):
    """Carries the arguments of a run's first LCR call out of its training loop."""


def first_call(script: Any) -> tuple:
    def stop(*arguments: Any) -> None:
        raise Reached(*arguments)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(script, "apply_lcr", stop):
        starts = script.Args.lcr_batch_size - 1
        try:
            script.train(
                script.Args(learning_starts=starts, compile=False, eval_episodes=0, device="cpu", run_dir=Path(folder))
            )
        except Reached as reached:
            return reached.args
    raise RuntimeError("the run ended before its first LCR call")


def plain_step(network: Any, inputs: torch.Tensor, neighbors: torch.Tensor) -> None:
    """The loss and its gradient. The optimiser's step is left out, in the plain version's favour."""
    weights = torch.rand(neighbors.shape[1], requires_grad=True)
    mix = sum(weight * network.features(inputs[column]) for weight, column in zip(weights, neighbors.T, strict=True))
    (mix - network.features(inputs)).square().mean().backward()


def seconds(function: Callable, *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def speed_lcr(scripts: tuple[str, ...] = SCRIPTS) -> None:
    """Print the time of one whole call, and of the plain version's best of three steps times the number of steps."""
    for name in scripts:
        script = importlib.import_module(name)
        agent, buffer, args, step = first_call(script)
        obs, *rest, episodes = buffer.latest(args.lcr_batch_size)
        neighbors = script.neighbor_indices(episodes, args.lcr_neighbors)
        if hasattr(agent, "actor"):
            work = [(agent.actor, obs), *((critic, torch.cat([obs, *rest], dim=1)) for critic in agent.critics)]
        else:
            work = [(agent.network, obs)]
        plain = min(sum(seconds(plain_step, *pair, neighbors) for pair in work) for _ in range(3))
        plain, ours = plain * args.lcr_gradient_steps, seconds(script.apply_lcr, agent, buffer, args, step)
        print(f"{name}: ours {ours:.2f} s, plain {plain:.1f} s, ratio {plain / ours:.1f}")


if __name__ == "__main__":
    tyro.cli(speed_lcr)
