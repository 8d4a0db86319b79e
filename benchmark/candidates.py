"""Scale-free forms of LCR to search among. Each is the training of sac_lcr_mujoco.py, with `apply_lcr` replaced.

python -m benchmark.candidates --lcr-networks critics --lcr-stretch 50   # bursts, on states from the whole buffer
python -m benchmark.candidates --lcr-persistent --lcr-batch-size 1 --lcr-gradient-steps 1 --lcr-states 100   # no bursts

In all of them W is divided by its sum, and the loss by the variance of what it predicts, so shrinking φ gains nothing.
"""

import contextlib
import dataclasses
import functools
import json
import math
import sys
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from numpy.random import Generator
from torch import Tensor, nn

import sac_lcr_mujoco as sac
from benchmark.curves import IMPLIED


@dataclasses.dataclass
class Args(sac.Args):
    """Train SAC with a scale-free form of LCR."""

    lcr_variant: tyro.conf.Suppress[Literal["paper"]] = "paper"  # no flag: `Constraint.loss` does the dividing here
    lcr_states: int = 5_000  # states per call; here --lcr-batch-size is only the steps between calls
    lcr_stretch: int = 0  # draw them from the whole buffer, in stretches this long; 0 takes the latest
    lcr_networks: Literal["all", "actor", "critics"] = "all"  # whose φ is constrained
    lcr_past_only: bool = False  # all K neighbours come before the state
    lcr_head: Literal["none", "mlp", "decoder"] = "none"  # an MLP corrects the mix, or decodes φ's input from it
    lcr_persistent: bool = False  # keep W and Adam from call to call, and do not decay the rate
    lcr_spread: float = 0.0  # weight of a penalty on holding the variance in few directions
    lcr_same_action: bool = False  # the critics see each stretch with its first action throughout

    def __post_init__(self) -> None:
        super().__post_init__()
        sac.require(self.lcr, "a candidate replaces LCR, so it cannot take --no-lcr")
        sac.require_range(self, 2, math.inf, "lcr_states")
        sac.require_range(self, 0, math.inf, "lcr_spread")
        sac.require_range(self, 0, min(self.lcr_states, self.learning_starts, self.buffer_size), "lcr_stretch")


def draw(buffer: sac.ReplayBuffer, args: Args, rng: Generator) -> tuple[Tensor, Tensor]:
    """A call's rows, and each one's neighbours. The end of a stretch counts as the end of an episode."""
    length = args.lcr_stretch or min(args.lcr_states, len(buffer))
    if args.lcr_stretch:
        ages = rng.integers(len(buffer) - length + 1, size=args.lcr_states // length)
    else:
        ages = np.zeros(1, np.int64)
    slots = (buffer.added - ages[:, None] + np.arange(-length, 0)) % buffer.capacity
    pieces = buffer.episodes[slots] * len(slots) + np.arange(len(slots))[:, None]
    k = args.lcr_neighbors
    neighbors = sac.neighbor_indices(torch.from_numpy(pieces.ravel()), 2 * k if args.lcr_past_only else k)[:, :k]
    rows = buffer[slots.ravel()]
    if args.lcr_same_action:
        actions = rows.view(*slots.shape, -1).split(buffer.widths, dim=2)[1]
        actions[:] = actions[:, :1].clone()
    return rows, neighbors.contiguous().to(buffer.device)


def concentration(features: Tensor) -> Tensor:
    """1/n if the variance is spread evenly over n directions. It is taken from up to 256 of the states."""
    sample = features[:: math.ceil(len(features) / 256)]
    centred = sample - sample.mean(dim=0)
    gram = centred @ centred.T
    return (gram / (gram.diagonal().sum() + 1e-12)).square().sum()


class Constraint(nn.Module):
    """The loss on one encoder, with the head, W and Adam that outlive a call."""

    def __init__(self, encoder: Any, args: Args) -> None:
        super().__init__()
        self.encoder, self.args, self.input_size = encoder, args, encoder[0].in_features
        width = args.hidden_sizes[-1]
        self.head = nn.Sequential()
        if args.lcr_head != "none":
            outputs = self.input_size if args.lcr_head == "decoder" else width
            self.head.extend([nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, outputs)])
        self.trained = [*encoder.parameters(), *self.head.parameters()]
        self.weights = nn.Parameter(torch.rand(args.lcr_neighbors))
        self.optimizer = sac.Adam([self.weights, *self.trained], args.lcr_learning_rate)

    def loss(self, inputs: Tensor, features: Tensor, neighbors: Tensor, weights: Tensor) -> Tensor:
        shares = weights / weights.sum().clamp(min=1e-8)
        guess = F.embedding_bag(neighbors, features, per_sample_weights=shares.expand(neighbors.shape), mode="sum")
        target = features
        if self.args.lcr_head == "mlp":
            guess = guess + self.head(guess)
        elif self.args.lcr_head == "decoder":
            guess, target = self.head(guess), inputs
        error = F.mse_loss(guess, target) / ((target - target.mean(dim=0)).square().mean() + 1e-12)
        return error + self.args.lcr_spread * concentration(features) if self.args.lcr_spread else error

    def burst(self, inputs: Tensor, neighbors: Tensor, step: int, rng: Generator) -> dict[str, float]:
        """The script's own call, with a fresh W and Adam."""
        steps, rate = self.args.lcr_gradient_steps, sac.lcr_rate(self.args, step)
        with mock.patch.object(sac, "lcr_loss", functools.partial(self.loss, inputs)):
            return sac.lcr_update(lambda: self.encoder(inputs), self.trained, neighbors, steps, rate, rng)

    def carry_on(self, inputs: Tensor, neighbors: Tensor) -> Tensor:
        """One more step of the lasting W and Adam. Returns the loss before it."""
        loss = self.loss(inputs, self.encoder(inputs), neighbors, self.weights)
        self.optimizer.step(torch.autograd.grad(loss, self.optimizer.params))
        with torch.no_grad():
            self.weights.clamp_(min=0)
        return loss.detach()


class Agent(sac.Agent):
    """SAC that holds its constraints, so that a checkpoint does too."""

    def __init__(self, args: Args, env: gym.Env, device: torch.device) -> None:
        super().__init__(args, env, device)
        networks = {"all": [self.actor, *self.critics], "actor": [self.actor], "critics": list(self.critics)}
        self.constraints: Any = nn.ModuleList(Constraint(net.encoder, args) for net in networks[args.lcr_networks])
        self.to(device)
        self.carry_on = sac.compiled(self.step_constraints, args, device)

    def step_constraints(self, rows: Tensor, neighbors: Tensor) -> Tensor:
        return torch.stack([each.carry_on(rows[:, : each.input_size], neighbors) for each in self.constraints]).mean()


def apply_lcr(agent: Agent, buffer: sac.ReplayBuffer, args: Args, step: int) -> dict[str, float]:
    rng = sac.generator(args.seed, "lcr", step)
    rows, neighbors = draw(buffer, args, rng)  # a row starts with (s, a)
    if args.lcr_persistent:
        losses = [agent.carry_on(rows, neighbors).item() for _ in range(args.lcr_gradient_steps)]
        return {"lcr/loss_before": losses[0]} if step % args.log_frequency < args.lcr_batch_size else {}
    results = [each.burst(rows[:, : each.input_size].contiguous(), neighbors, step, rng) for each in agent.constraints]
    return {tag: sum(result[tag] for result in results) / len(results) for tag in results[0]}


class Run(sac.Run):
    def check_config(self) -> None:
        """First write into a stored form's config.json the settings that it only implies."""
        path = self.dir / "config.json"
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):  # left to the script's check
            config = json.loads(path.read_text())
            whole = IMPLIED["lcr_states"] | config["args"]
            if "lcr_states" in whole and whole != config["args"]:
                with sac.replacing(path) as file:
                    file.write(json.dumps(config | {"args": whole}, indent=2).encode())
        super().check_config()


def train(args: Args) -> Path:
    args.exp_name += "_candidate"
    with mock.patch.multiple(sac, Agent=Agent, Run=Run, apply_lcr=apply_lcr):
        return sac.train(args)


def main(argv: list[str]) -> None:
    try:
        train(tyro.cli(Args, args=argv))
    except (sac.RunError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
