"""Rainbow with Locally Constrained Representations (LCR, arXiv:2209.09441) on Atari.

    python rainbow_lcr_atari.py --env-id BreakoutNoFrameskip-v4            # Rainbow with LCR
    python rainbow_lcr_atari.py --env-id BreakoutNoFrameskip-v4 --no-lcr   # the baseline

Every B steps, LCR trains an encoder φ and K weights W ≥ 0 on the last B states, to minimise

    mean over T of (Σₖ Wₖ φ(neighbour k of T) − φ(T))²

Start at `train`, near the end, then read `Agent.update` and `lcr_update`.
"""

import contextlib
import copy
import ctypes
import dataclasses
import fcntl
import json
import logging
import math
import os
import re
import sys
import time
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO, Literal

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from numpy.random import Generator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor, nn
from tqdm import tqdm

try:
    import ale_py
    import cv2
except ImportError as error:
    sys.exit(f"error: {error}\nRun in the repository: pip install '.[atari]'")


@dataclasses.dataclass
class Args:
    """Train Rainbow, with or without LCR, on an Atari game. One step is four frames."""

    env_id: str = "BreakoutNoFrameskip-v4"  # <Game>NoFrameskip-v4, or ALE/<Game>-v5 for sticky actions
    total_timesteps: int = 1_250_000  # environment steps to train for
    seed: int = 1  # seeds the networks, the episodes and every draw
    exp_name: str = ""  # name of this arm (default: rainbow_lcr or rainbow)
    run_dir: Path | None = None  # folder to start or resume the run in (default: a new one under runs/)
    device: str = "auto"  # auto, cpu, cuda, cuda:N or mps
    threads: int = 1  # CPU threads for torch
    compile: bool = True  # run the update through torch.compile
    mixed_precision: bool = True  # bfloat16 products in the backward pass, on CPUs that have them
    log_frequency: int = 1_000  # steps between logs of the losses and the speed
    eval_frequency: int = 50_000  # steps between evaluations
    eval_episodes: int = 10  # episodes per evaluation; 0 turns it off
    eval_max_steps: int = 27_000  # cuts off an evaluation episode that the task does not end
    checkpoint_frequency: int = 100_000  # steps between checkpoints, each taken at the next episode's end
    keep_checkpoint: bool = True  # keep checkpoint.pt once the run is complete

    max_episode_steps: int = 27_000  # time limit of a game
    noop_max: int = 30  # most no-op frames at the start of a game
    hidden_size: int = 512  # hidden units of each duelling stream
    learning_starts: int = 20_000  # steps before the first update
    train_frequency: int = 4  # steps between updates
    target_network_frequency: int = 8_000  # steps between copies to the target network
    buffer_size: int = 1_000_000  # frames kept for replay, 7 kB each
    batch_size: int = 32  # transitions per update
    gamma: float = 0.99  # discount
    n_step: int = 3  # rewards summed before bootstrapping
    learning_rate: float = 6.25e-5  # Adam's learning rate
    adam_eps: float = 1.5e-4  # Adam's epsilon
    max_grad_norm: float = 10.0  # the gradient's norm is clipped to this
    n_atoms: int = 51  # atoms of the return distribution
    v_min: float = -10.0  # lowest atom
    v_max: float = 10.0  # highest atom
    noisy_std: float = 0.5  # σ₀, the noisy layers' initial noise
    prioritized_replay_alpha: float = 0.5  # ω, the exponent on priorities
    prioritized_replay_beta: float = 0.4  # first importance exponent β; it rises linearly to 1
    eval_epsilon: float = 0.001  # chance of a random action in evaluation, which frees a stuck agent

    lcr: bool = True  # apply LCR
    lcr_variant: Literal["paper", "scale-free"] = "paper"  # scale-free gains nothing by shrinking φ
    lcr_neighbors: int = 10  # K, neighbours per state
    lcr_batch_size: int = 1_000  # B, states per call and steps between calls
    lcr_gradient_steps: int = 20  # gradient steps per call
    lcr_learning_rate: float = 6.25e-6  # learning rate of the first call
    lcr_lr_decay: float = 1.0  # multiplies that rate after each call

    def __post_init__(self) -> None:
        suffix = {"paper": "", "scale-free": "_scale_free"}[self.lcr_variant]
        self.exp_name = self.exp_name or (f"rainbow_lcr{suffix}" if self.lcr else "rainbow")
        require_range(self, 0, 1, "gamma learning_rate lcr_learning_rate lcr_lr_decay eval_epsilon")
        require_range(self, 0, 1, "prioritized_replay_alpha prioritized_replay_beta")
        require_range(self, 0, math.inf, "seed eval_episodes learning_starts noop_max noisy_std max_grad_norm")
        require_range(self, 1e-12, 1, "adam_eps")
        require_range(self, 1, math.inf, "total_timesteps threads hidden_size batch_size n_step eval_max_steps")
        require_range(self, 1, math.inf, "max_episode_steps train_frequency target_network_frequency")
        require_range(self, 2, math.inf, "n_atoms")
        require_range(self, 8, math.inf, "buffer_size")
        require(-math.inf < self.v_min < self.v_max < math.inf, "--v-min must be below --v-max, and both finite")
        require_range(self, 1, math.inf, "log_frequency eval_frequency checkpoint_frequency")
        require_range(self, 1, math.inf, "lcr_neighbors lcr_batch_size lcr_gradient_steps")
        require(self.buffer_size >= self.lcr_batch_size or not self.lcr, "--buffer-size is below --lcr-batch-size")


class RunError(Exception):
    """A fault that the user can act on. `main` prints it without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise RunError(message)


def require_range(args: Args, low: float, high: float, names: str) -> None:
    for name in names.split():
        value = getattr(args, name)
        inside = np.size(value) and all(low <= x <= high and x != math.inf for x in np.ravel(value))
        require(inside, f"--{name.replace('_', '-')} must be finite and from {low} to {high}, not {value}")


def gym_make(env_id: str, extra: str, **options: Any) -> gym.Env:
    """`gym.make`, with a short message in place of a traceback. `extra` is the pip extra for this kind of task."""
    name, _, version = env_id.rpartition("-")
    retired = version in ("v2", "v3") and f"{name}-v4" in gym.registry and extra == "mujoco"
    require(not retired, f"{env_id} is no longer part of Gymnasium: use {name}-v4")
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # v4 is the default on purpose
            return gym.make(env_id, **options)
    except (gym.error.Error, ImportError, ValueError) as error:
        missing = isinstance(error, gym.error.DependencyNotInstalled | ImportError)
        hint = f"\nIf a package is missing, run in the repository: pip install '.[{extra}]'" if missing else ""
        raise RunError(f"cannot make {env_id}: {error}{hint}") from error


def make_env(args: Args, **options: Any) -> gym.Env:
    """Whole games with unclipped scores, as stacks of four 84×84 grey frames."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    cv2.setNumThreads(1)
    with gym_make(args.env_id, "atari") as env:
        require(isinstance(env.unwrapped, ale_py.AtariEnv), f"{args.env_id} is not an Atari game")
    # The wrappers alone skip frames and keep time. The emulator's own limit would cut a step short of its last frame.
    env = gym_make(args.env_id, "atari", frameskip=1, obs_type="grayscale", max_num_frames_per_episode=None, **options)
    env = gym.wrappers.AtariPreprocessing(env, noop_max=args.noop_max, frame_skip=4, screen_size=84)
    env = gym.wrappers.TimeLimit(env, args.max_episode_steps)
    return gym.wrappers.FrameStackObservation(env, 4, padding_type="reset")


def pixels(stacks: np.ndarray, device: torch.device) -> Tensor:
    """uint8 frame stacks as the network's input: floats in [0, 1], laid out channels last for fast convolutions."""
    return torch.from_numpy(np.stack([*stacks.swapaxes(0, 1)], axis=3)).to(device).float().div_(255).permute(0, 3, 1, 2)


def require_memory(size: int) -> None:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    require(size < memory, f"--buffer-size needs {size / 1e9:.1f} GB of memory; this machine has {memory / 1e9:.1f} GB")


class ReplayBuffer:
    """A ring of frames with prioritised n-step sampling. A slot holds a frame and the step taken from it.

    A slot has priority 0, and is never drawn, if no step was taken from it (the newest frame, and an episode's last)
    or if the frames before it are overwritten. Priorities lie in rows, so a draw picks a row and then a slot in it.
    """

    ROW = 1024

    def __init__(self, args: Args, device: torch.device) -> None:
        self.args, self.device, self.capacity, self.added = args, device, args.buffer_size, 0
        require_memory(self.capacity * (84 * 84 + 48))
        self.frames = np.zeros((self.capacity, 84, 84), np.uint8)  # memory is taken only as it fills
        self.actions, self.episodes, self.ages = (np.zeros(self.capacity, np.int64) for _ in range(3))
        self.rewards, self.terminals = (np.zeros(self.capacity, np.float32) for _ in range(2))
        self.row_sums = np.zeros(math.ceil(self.capacity / self.ROW))
        self.priorities = np.zeros(len(self.row_sums) * self.ROW)
        self.max_priority = 1.0

    def add_frame(self, obs: np.ndarray, episode: int, age: int = 0) -> None:
        """Store the newest frame of `obs`, which comes `age` steps into its episode."""
        slot = self.added % self.capacity
        self.frames[slot], self.episodes[slot], self.ages[slot] = obs[-1], episode, age
        self.set_priorities((slot + np.arange(4)) % self.capacity, 0.0)
        self.added += 1

    def add(self, action: int, reward: float, next_obs: np.ndarray, terminal: bool) -> None:
        """Store the step taken from the newest frame."""
        slot = (self.added - 1) % self.capacity
        self.actions[slot], self.rewards[slot], self.terminals[slot] = action, reward, terminal
        self.set_priorities(np.array([slot]), self.max_priority)
        self.add_frame(next_obs, self.episodes[slot], self.ages[slot] + 1)

    def set_priorities(self, slots: np.ndarray, priorities: Any) -> None:
        self.priorities[slots] = priorities
        rows = slots // self.ROW
        self.row_sums[rows] = self.priorities.reshape(-1, self.ROW)[rows].sum(axis=1)

    def prioritize(self, slots: np.ndarray, losses: Tensor) -> None:
        priorities = (losses.cpu().numpy() + 1e-6) ** self.args.prioritized_replay_alpha
        self.max_priority = max(self.max_priority, float(priorities.max()))
        self.set_priorities(slots, priorities)

    def sample(self, size: int, rng: Generator) -> np.ndarray:
        """Slots in proportion to their priority. Draws lie in (0, 1], so no rounding can reach an empty slot."""
        totals = self.row_sums.cumsum()
        rows = totals.searchsorted((np.arange(1, size + 1) - rng.random(size)) / size * totals[-1])
        within = self.priorities.reshape(-1, self.ROW)[rows].cumsum(axis=1)
        return rows * self.ROW + (within < (1 - rng.random((size, 1))) * within[:, -1:]).sum(axis=1)

    def observations(self, slots: np.ndarray) -> Tensor:
        """The observations as the agent saw them: an episode's first frame repeats to fill a stack."""
        back = np.minimum([3, 2, 1, 0], self.ages[slots, None])
        return pixels(self.frames[(slots[:, None] - back) % self.capacity], self.device)

    def batch(self, slots: np.ndarray, beta: float) -> list[Tensor]:
        """obs, action, n-step return, the obs to bootstrap from, its discount, and the importance weight."""
        ahead, returns, discounts = slots, np.zeros(len(slots), np.float32), np.ones(len(slots), np.float32)
        for _ in range(self.args.n_step):
            moves = (self.priorities[ahead] > 0) & (discounts > 0)
            returns += moves * discounts * self.rewards[ahead]
            discounts *= np.where(moves, self.args.gamma * (1 - self.terminals[ahead]), 1)
            ahead = (ahead + moves) % self.capacity
        weights = (self.priorities[slots] / self.priorities[slots].min()).astype(np.float32) ** -beta
        arrays = self.observations(slots), self.actions[slots], returns, self.observations(ahead), discounts, weights
        return [torch.as_tensor(array, device=self.device) for array in arrays]

    def latest(self, size: int) -> tuple[Tensor, Tensor]:
        """The observations and episode numbers of the last `size` steps, oldest first."""
        slots = np.arange(max(0, self.added - min(2 * size + 1, self.capacity)), self.added) % self.capacity
        slots = slots[self.priorities[slots] > 0][-size:]
        return self.observations(slots), torch.from_numpy(self.episodes[slots]).to(self.device)

    def state_dict(self) -> dict[str, Any]:
        names = "actions", "episodes", "ages", "rewards", "terminals", "priorities", "row_sums"
        return {
            "added": self.added,
            "max_priority": self.max_priority,
            "arrays": {name: torch.from_numpy(getattr(self, name)[: self.added + 1]) for name in names},
            "frames": [torch.from_numpy(piece) for piece in np.array_split(self.frames[: self.added], 64)],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added, self.max_priority = state["added"], state["max_priority"]
        for name, array in state["arrays"].items():
            getattr(self, name)[: len(array)] = array.numpy()
        for piece in np.array_split(self.frames[: self.added], len(state["frames"])):
            piece[:] = state["frames"].pop(0).numpy()  # each piece is freed once copied, so memory never doubles


@torch.library.custom_op("lcr::mixed_linear", mutates_args=())
def mixed_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`F.linear` through oneDNN: float32 forward, bfloat16 products backward. Only speed needs this."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def mixed_linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x, weight, _ = ctx.saved_tensors
    low = grad.bfloat16()
    return (low @ weight.bfloat16()).float(), (low.T @ x.bfloat16()).float(), grad.sum(0)


mixed_linear.register_fake(F.linear)
mixed_linear.register_autograd(
    mixed_linear_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


class Linear(nn.Linear):
    """`nn.Linear`, which with `mixed` sends large inputs through `mixed_linear` on a CPU with native bfloat16."""

    def __init__(self, inputs: int, outputs: int, mixed: bool) -> None:
        super().__init__(inputs, outputs)
        self.mixed = mixed and torch.cpu.get_capabilities().get("avx512_bf16", False)

    def forward(self, x: Tensor) -> Tensor:
        linear = mixed_linear if self.mixed and x.is_cpu and x.numel() > 1024 else F.linear
        return linear(x, self.weight, self.bias)


class NoisyLinear(nn.Module):
    """A layer with factorised noise (Fortunato et al., arXiv:1706.10295)."""

    def __init__(self, inputs: int, outputs: int, args: Args) -> None:
        super().__init__()
        self.sizes = [inputs, outputs]
        self.mu, self.sigma = (Linear(inputs, outputs, args.mixed_precision) for _ in range(2))
        for param in self.sigma.parameters():
            nn.init.constant_(param, args.noisy_std / math.sqrt(inputs))

    def forward(self, x: Tensor, noise: Tensor) -> Tensor:
        noise_in, noise_out = noise.split(self.sizes)
        if len(x) == 1:  # for one row, a second product costs less than building the noisy weight
            return self.mu(x) + self.sigma(x * noise_in) * noise_out
        weight = self.mu.weight + self.sigma.weight * noise_out.outer(noise_in)
        bias = self.mu.bias + self.sigma.bias * noise_out
        return torch.func.functional_call(self.mu, {"weight": weight, "bias": bias}, x)


class Network(nn.Module):
    """Three convolutions, whose flattened output is φ, under noisy duelling streams."""

    def __init__(self, actions: int, args: Args) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            *(nn.Conv2d(4, 32, 8, stride=4), nn.ReLU(inplace=True)),
            *(nn.Conv2d(32, 64, 4, stride=2), nn.ReLU(inplace=True)),
            *(nn.Conv2d(64, 64, 3, stride=1), nn.ReLU(inplace=True)),
        ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.value_hidden = NoisyLinear(64 * 7 * 7, args.hidden_size, args)
        self.value = NoisyLinear(args.hidden_size, args.n_atoms, args)
        self.advantage_hidden = NoisyLinear(64 * 7 * 7, args.hidden_size, args)
        self.advantage = NoisyLinear(args.hidden_size, actions * args.n_atoms, args)
        self.noise_sizes = [sum(layer.sizes) for layer in self.children() if isinstance(layer, NoisyLinear)]

    def features(self, obs: Tensor) -> Tensor:
        return self.encoder(obs).permute(0, 2, 3, 1).flatten(1)  # in memory order, so without a copy

    def forward(self, obs: Tensor, noise: Tensor) -> Tensor:
        """Log-probabilities of the atoms, as (batch, action, atom)."""
        phi, noises = self.features(obs), noise.split(self.noise_sizes)
        value = self.value(self.value_hidden(phi, noises[0]).relu(), noises[1])[:, None]
        advantage = self.advantage(self.advantage_hidden(phi, noises[2]).relu(), noises[3])
        advantage = advantage.view(len(obs), -1, value.shape[2])
        return (value + advantage - advantage.mean(dim=1, keepdim=True)).log_softmax(dim=2)


def project(probabilities: Tensor, positions: Tensor, atoms: Tensor) -> Tensor:
    """Share the mass at each position between the two atoms around it (Bellemare et al., arXiv:1707.06887, Eq. 7)."""
    distances = (positions.clamp(atoms[0], atoms[-1])[:, :, None] - atoms).abs() / (atoms[1] - atoms[0])
    return (probabilities[:, :, None] * (1 - distances).clamp(min=0)).sum(dim=1)


class Adam(nn.Module):
    """The step of `torch.optim.Adam`, written out so that it compiles into one graph with the loss."""

    def __init__(self, params: Iterable[Tensor], learning_rate: float, eps: float = 1e-8) -> None:
        super().__init__()
        self.params, self.learning_rate, self.eps = list(params), learning_rate, eps
        self.means = nn.ParameterList(map(torch.zeros_like, self.params)).requires_grad_(False)
        self.squares = copy.deepcopy(self.means)
        self.corrections = nn.Buffer(torch.zeros(2))  # 1 − β₁ᵗ and 1 − β₂ᵗ

    @torch.no_grad()
    def step(self, grads: Iterable[Tensor]) -> None:
        self.corrections.add_((1 - self.corrections) * self.corrections.new_tensor([1 - 0.9, 1 - 0.999]))
        rate, scale = self.learning_rate / self.corrections[0], 1 / self.corrections[1]
        for param, grad, mean, square in zip(self.params, grads, self.means, self.squares, strict=True):
            mean.lerp_(grad, 1 - 0.9)
            square.lerp_(grad * grad, 1 - 0.999)
            param.sub_(rate * mean / ((scale * square).sqrt() + self.eps))


def clip_norm(grads: tuple[Tensor, ...], limit: float) -> list[Tensor]:
    """Scale `grads` down to a joint norm of at most `limit`."""
    flat = torch.cat([grad.flatten() for grad in grads])
    flat = flat * (limit / (flat.square().sum().sqrt() + 1e-6)).clamp(max=1)
    return [part.view_as(grad) for part, grad in zip(flat.split([g.numel() for g in grads]), grads, strict=True)]


class Agent(nn.Module):
    """Rainbow (Hessel et al., arXiv:1710.02298)."""

    def __init__(self, args: Args, env: gym.Env, device: torch.device) -> None:
        super().__init__()
        self.args, self.device, self.actions = args, device, gym.spaces.flatdim(env.action_space)
        self.network = Network(self.actions, args)
        self.target = copy.deepcopy(self.network).requires_grad_(False)
        self.atoms = nn.Buffer(torch.linspace(args.v_min, args.v_max, args.n_atoms))
        self.optimizer = Adam(self.network.parameters(), args.learning_rate, args.adam_eps)
        self.to(device)

    def noise(self, rng: Generator, *shape: int) -> Tensor:
        """sign(ε) √|ε| of a normal ε for each input and output of the noisy layers."""
        draws = rng.standard_normal((*shape, sum(self.network.noise_sizes)), np.float32)
        return torch.from_numpy(np.sign(draws) * np.sqrt(np.abs(draws))).to(self.device)

    @torch.no_grad()
    def q_values(self, obs: Tensor, noise: Tensor) -> Tensor:
        return (self.network(obs, noise).exp() * self.atoms).sum(dim=2)

    def act(self, obs: np.ndarray, rng: Generator, exploration: float) -> int:
        """With `exploration` 1, greedy under fresh noise; with 0, almost always greedy under the mean weights."""
        if not exploration and rng.random() < self.args.eval_epsilon:
            return int(rng.integers(self.actions))
        return int(self.q_values(pixels(obs[None], self.device), exploration * self.noise(rng)).argmax())

    def update(self, batch: list[Tensor], noise: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """One step of distributional double Q-learning, with three draws of `noise`. Also returns each row's loss."""
        obs, action, n_step_return, next_obs, discount, weight = batch
        rows = torch.arange(len(obs), device=obs.device)
        with torch.no_grad():
            next_action = self.q_values(next_obs, noise[1]).argmax(dim=1)
            next_probabilities = self.target(next_obs, noise[0])[rows, next_action].exp()
            target = project(next_probabilities, n_step_return[:, None] + discount[:, None] * self.atoms, self.atoms)
        log_probabilities = self.network(obs, noise[2])[rows, action]
        losses = -(target * log_probabilities).sum(dim=1)
        loss = (weight * losses).mean()
        self.optimizer.step(clip_norm(torch.autograd.grad(loss, self.optimizer.params), self.args.max_grad_norm))
        q_values = (log_probabilities.detach().exp() * self.atoms).sum(dim=1)
        return losses.detach(), {"losses/td_loss": loss.detach(), "losses/q_values": q_values.mean()}

    def copy_target(self) -> None:
        self.target.load_state_dict(self.network.state_dict())


def neighbor_indices(episode_ids: Tensor, k: int) -> Tensor:
    """(B,) → (B, k): each state's neighbours in time order, clamped to its own episode within the batch."""
    _, episode, lengths = episode_ids.unique_consecutive(return_inverse=True, return_counts=True)
    ends = lengths.cumsum(0)
    first, last = (ends - lengths)[episode, None], ends[episode, None] - 1
    offsets = torch.tensor([*range(-(k // 2), 0), *range(1, k - k // 2 + 1)], device=episode_ids.device)
    now = torch.arange(len(episode_ids), device=episode_ids.device)[:, None]
    return (now + offsets).clamp(first, last)


def lcr_loss(features: Tensor, neighbors: Tensor, weights: Tensor) -> Tensor:
    """Mean of (Σₖ Wₖ φ(neighbour k of T) − φ(T))², for features (B, D), neighbors (B, K) and weights (K,)."""
    # This is weights @ features[neighbors], without the (B, K, D) tensor and with a deterministic backward pass.
    mix = F.embedding_bag(neighbors, features, per_sample_weights=weights.expand(neighbors.shape), mode="sum")
    return F.mse_loss(mix, features)


def lcr_update(
    encode: Callable[[], Tensor],
    params: Iterable[Tensor],
    neighbors: Tensor,
    steps: int,
    learning_rate: float,
    rng: Generator,
    scale_free: bool = False,
) -> dict[str, float]:
    """One call of Algorithm 1. `encode()` gives φ of the B states in time order; `params` are the encoder's.

    `scale_free` is not in the paper. It divides W by its sum, and the loss by φ's variance.
    """
    weights = torch.tensor(rng.random(neighbors.shape[1], np.float32), device=neighbors.device, requires_grad=True)
    optimizer = torch.optim.Adam([weights, *params], learning_rate)

    def effective_weights() -> Tensor:
        return weights / weights.sum().clamp(min=1e-8) if scale_free else weights

    def loss(features: Tensor) -> Tensor:
        error = lcr_loss(features, neighbors, effective_weights())
        if scale_free:
            variance = F.mse_loss(features, features.detach().mean(dim=0).expand_as(features))  # faster than .var()
            return error / (variance + 1e-12)
        return error

    with torch.no_grad():
        before = encode()
        loss_before = loss(before)

    for _ in range(steps):
        optimizer.zero_grad()
        loss(encode()).backward()
        optimizer.step()
        with torch.no_grad():
            weights.clamp_(min=0)
    optimizer.zero_grad()

    with torch.no_grad():
        after = encode()
        return {
            "lcr/loss_before": loss_before.item(),
            "lcr/loss_after": loss(after).item(),
            "lcr/weight_sum": effective_weights().sum().item(),
            "lcr/feature_norm_ratio": (after.norm() / before.norm()).item() if before.any() else 1.0,
            "lcr/active_units": after.ne(0).any(dim=0).float().mean().item(),
            "lcr/learning_rate": learning_rate,
        }


def lcr_rate(args: Args, step: int) -> float:
    """The learning rate of the call at `step`, decayed once for each call before it."""
    earlier_calls = step // args.lcr_batch_size - args.learning_starts // args.lcr_batch_size - 1
    return args.lcr_learning_rate * args.lcr_lr_decay**earlier_calls


def apply_lcr(agent: Agent, buffer: ReplayBuffer, args: Args, step: int) -> dict[str, float]:
    """Constrain the online network's convolutions."""
    obs, episodes = buffer.latest(args.lcr_batch_size)
    neighbors, rng = neighbor_indices(episodes, args.lcr_neighbors), generator(args.seed, "lcr", step)
    rate, scale_free = lcr_rate(args, step), args.lcr_variant == "scale-free"
    params, steps = agent.network.encoder.parameters(), args.lcr_gradient_steps

    def mean_q() -> float:
        return agent.q_values(obs, obs.new_zeros(sum(agent.network.noise_sizes))).amax(dim=1).mean().item()

    q_before = mean_q()
    metrics = lcr_update(lambda: agent.network.features(obs), params, neighbors, steps, rate, rng, scale_free)
    return metrics | {"lcr/q_before": q_before, "lcr/q_after": mean_q()}


def evaluate(agent: Agent, env: gym.Env, args: Args, step: int) -> dict[str, float]:
    """Play `args.eval_episodes` episodes without exploration."""
    rng = generator(args.seed, "eval", step)
    total, successes = 0.0, []
    for _ in range(args.eval_episodes):
        obs, info = env.reset(seed=int(rng.integers(2**31)))
        for _ in range(args.eval_max_steps):
            obs, reward, terminated, truncated, info = env.step(agent.act(obs, rng, exploration=0.0))
            total += float(reward)
            if terminated or truncated:
                break
        successes += [float(info["is_success"])] if "is_success" in info else []
    metrics = {"eval/mean_return": total / args.eval_episodes}
    return metrics | ({"eval/success_rate": sum(successes) / args.eval_episodes} if successes else {})


def generator(seed: int, purpose: str, number: int) -> Generator:
    """Each episode, LCR call and evaluation has its own stream: none disturbs another, and none needs saving."""
    return np.random.default_rng([seed, number, *purpose.encode()])


def set_up_torch(args: Args) -> torch.device:
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present += ["cuda"] * bool(present) + ["cpu"] + ["mps"] * torch.backends.mps.is_available()
    require(args.device in ["auto", *present], f"--device {args.device} is not available, only {', '.join(present)}")
    torch.set_num_threads(args.threads)
    torch.set_flush_denormal(True)  # Adam's averages for dead units decay into denormals, which are slow
    warnings.filterwarnings("ignore", "The value of the smallest subnormal")  # NumPy 1 remarks on that
    if sys.platform == "linux":  # keep freed memory for the next update: mapping it anew takes up to 25% of the time
        for option, size in (-1, 2**29), (-3, 2**25):  # M_TRIM_THRESHOLD, M_MMAP_THRESHOLD
            ctypes.CDLL(None).mallopt(option, size)
    torch.manual_seed(args.seed)
    torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32 = True, False  # a GPU computes in float32 too
    warnings.filterwarnings("ignore", "TensorFloat32")  # the compiler advises otherwise
    return torch.device(present[0] if args.device == "auto" else args.device)


def compiled(update: Callable, args: Args, device: torch.device) -> Callable:
    """`update` as one graph, gradients and optimiser included. Without a C++ compiler it warns and runs eagerly."""
    torch._dynamo.config.trace_autograd_ops = True
    torch._dynamo.config.suppress_errors = True
    notice = "torch.compile failed (is a C++ compiler installed?), so the update runs eagerly"
    logging.getLogger("torch._dynamo.convert_frame").filters = [lambda _: bool(warnings.warn(notice, stacklevel=1))]
    options: Any = {"triton.cudagraphs": device.type == "cuda", "cpp_wrapper": device.type == "cpu"}
    return torch.compile(update, dynamic=False, options=options, disable=not args.compile)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write `path` by rename, so that it is whole whenever the process dies."""
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except RuntimeError as error:  # torch.save wraps the cause, such as a full disk or Ctrl-C
        raise error.__context__ or error from None
    finally:
        partial.unlink(missing_ok=True)


class Run(contextlib.ExitStack):
    """The run folder, its logs and its checkpoints of `parts`. It counts to `budget` in `unit`s (step or episode)."""

    FORMAT_VERSION = 1
    FREE_ON_RESUME = ("run_dir", "device", "threads", "compile", "checkpoint_frequency", "keep_checkpoint")

    def __init__(self, args: Args, budget: int, unit: str, **parts: Any) -> None:
        super().__init__()
        name = f"{args.env_id}__{args.exp_name}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
        self.dir = Path(args.run_dir or Path("runs", re.sub(r"[^\w.-]", "_", name)))
        self.args, self.budget, self.unit, self.parts = args, budget, unit, parts
        self.step = self.episode = self.saved_step = 0
        self.losses: dict[str, float] = {}

    def __enter__(self) -> "Run":
        self.dir.mkdir(parents=True, exist_ok=True)
        self.csv = self.enter_context((self.dir / "metrics.csv").open("ab"))
        try:
            fcntl.flock(self.csv, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RunError(f"another process is using {self.dir}") from None
        self.check_config()
        if (self.dir / "model.pt").exists():
            print(f"{self.dir} is already complete")
            self.budget = 0
            return self
        self.events = self.enter_context((self.dir / "events.out.tfevents.lcr").open("ab"))
        self.restore()
        print(f"{self.dir}: starting at step {self.step} on {self.parts['agent'].device}")
        self.bar = self.enter_context(tqdm(total=self.budget, initial=getattr(self, self.unit), unit=self.unit))
        self.clock = (self.step, time.perf_counter())
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with contextlib.suppress(OSError):  # on a full disk, closing fails as the last write did
            super().__exit__(kind, error, traceback)
        if isinstance(error, RunError | OSError | KeyboardInterrupt):
            cause = str(error) or "interrupted"
            raise RunError(f"stopped at step {self.step}: {cause}\n{self.dir} resumes from step {self.saved_step}")

    def check_config(self) -> None:
        """Record the settings of a new run, or refuse to continue an old one with other settings."""
        path, settings = self.dir / "config.json", json.loads(json.dumps(dataclasses.asdict(self.args), default=str))
        if not path.exists():
            has_results = self.csv.tell() or any(self.dir.glob("*.pt"))
            require(not has_results, f"{self.dir} has results but no config.json")
            libraries = ("torch", "numpy", "gymnasium", "mujoco", "robosuite", "minigrid", "ale_py")
            versions = {name: sys.modules[name].__version__ for name in libraries if name in sys.modules}
            config = {"format_version": self.FORMAT_VERSION, "script": Path(__file__).stem, "args": settings}
            config |= {"device": str(self.parts["agent"].device), "versions": versions}
            with replacing(path) as file:
                file.write(json.dumps(config, indent=2).encode())
        try:
            config = json.loads(path.read_text())
            version, stored = config["format_version"], config["args"]
        except (ValueError, KeyError, TypeError) as error:
            raise RunError(f"{path} is damaged or is not a run's: {error!r}") from error
        require(version == self.FORMAT_VERSION, f"{path} has format version {version}, which this script cannot read")
        if "lcr" in stored:
            stored.setdefault("lcr_variant", "paper")  # what a run without this setting used
        names = sorted((settings.keys() | stored.keys()).difference(self.FREE_ON_RESUME))
        changed = [f"{name}={stored.get(name)}" for name in names if stored.get(name) != settings.get(name)]
        require(not changed, f"{self.dir} holds a run with other settings: {', '.join(changed)}")

    def restore(self) -> None:
        """Load the checkpoint, if there is one, and cut the logs back to where it was taken."""
        path, log_sizes = self.dir / "checkpoint.pt", [0, 0]
        if path.exists():
            try:
                with zipfile.ZipFile(path) as archive:  # torch.load skips the checksums
                    require(archive.testzip() is None, "wrong checksum")
                state = torch.load(path, map_location="cpu", weights_only=True)
                for name, part in self.parts.items():
                    part.load_state_dict(state[name])
                self.step, self.episode, log_sizes = state["step"], state["episode"], state["log_sizes"]
                self.losses = state["losses"]
            except Exception as error:
                raise RunError(f"{path} is damaged ({str(error)[:80]!r}); remove it to start again") from error
        require(self.csv.seek(0, os.SEEK_END) >= log_sizes[0], f"{self.csv.name} has lost rows since the checkpoint")
        for file, size in zip((self.csv, self.events), log_sizes, strict=True):
            file.seek(file.truncate(size if size <= file.tell() else 0))
        self.csv.write(b"" if self.csv.tell() else b"step,tag,value\n")
        self.saved_step = self.step

    def save(self) -> None:
        require(all(p.isfinite().all() for p in self.parts["agent"].parameters()), "the weights are not finite")
        state = {name: part.state_dict() for name, part in self.parts.items()}
        state |= {"step": self.step, "episode": self.episode, "log_sizes": [self.csv.tell(), self.events.tell()]}
        for log in (self.csv, self.events):
            log.flush()
            os.fsync(log.fileno())
        with replacing(self.dir / "checkpoint.pt") as file:
            torch.save(state | {"losses": self.losses}, file)
        self.saved_step = self.step

    def log(self, metrics: Mapping[str, float]) -> None:
        event = Event(step=self.step, wall_time=time.time())
        for tag, value in metrics.items():
            require(math.isfinite(value), f"{tag} is not finite")
            self.csv.write(f"{self.step},{tag},{value}\n".encode())
            event.summary.value.add(tag=tag, simple_value=value)
        RecordWriter(self.events).write(event.SerializeToString())
        self.csv.flush()
        self.events.flush()

    @property
    def finished(self) -> bool:
        return getattr(self, self.unit) >= self.budget

    @property
    def evaluation_due(self) -> bool:
        return self.args.eval_episodes > 0 and (self.step % self.args.eval_frequency == 0 or self.finished)

    def start_episode(self, env: gym.Env) -> tuple[np.ndarray, Generator]:
        """Reset `env`. An episode depends on the seed and its number alone, so no simulator state needs saving."""
        rng = generator(self.args.seed, "train", self.episode)
        obs, _ = env.reset(seed=int(rng.integers(2**31)))
        require(np.isfinite(obs).all(), "the observation is not finite")
        self.score, self.first_step = 0.0, self.step
        return obs, rng

    def count_step(self, obs: np.ndarray, reward: Any, done: bool, info: dict[str, Any]) -> None:
        self.step += 1
        self.score += float(reward)
        require(math.isfinite(self.score), "the reward is not finite")
        require(np.isfinite(obs).all(), "the observation is not finite")
        if done:
            self.episode += 1
            metrics = {"charts/episodic_return": self.score, "charts/episodic_length": self.step - self.first_step}
            self.log(metrics | ({"charts/success": float(info["is_success"])} if "is_success" in info else {}))
            self.bar.set_postfix_str(f"return={self.score:.2f}", refresh=False)

    def record(self, losses: Mapping[str, Tensor | float]) -> None:
        """Keep the latest of each number for the next log."""
        for tag, value in losses.items():
            self.losses[tag] = float(value)
            require(math.isfinite(self.losses[tag]), f"{tag} is not finite")

    def end_step(self, done: bool) -> None:
        """Log and checkpoint when they are due."""
        self.bar.update(getattr(self, self.unit) - self.bar.n)
        if self.step % self.args.log_frequency == 0 or self.finished:
            (step, then), self.clock = self.clock, (self.step, time.perf_counter())
            self.log(self.losses | {"charts/SPS": (self.step - step) / (self.clock[1] - then)})
        period = self.args.checkpoint_frequency
        if done and self.step // period > self.saved_step // period or self.finished:
            self.save()

    def complete(self) -> None:
        """Write model.pt, the trained weights alone, which marks the run as complete."""
        if not (self.dir / "model.pt").exists():
            weights = self.parts["agent"].named_parameters()
            with replacing(self.dir / "model.pt") as file:
                torch.save({name: weight.detach().cpu() for name, weight in weights if weight.requires_grad}, file)
        if not self.args.keep_checkpoint:
            (self.dir / "checkpoint.pt").unlink(missing_ok=True)


def train(args: Args) -> Path:
    """Train, or continue the run in `args.run_dir`. Returns the run folder."""
    device = set_up_torch(args)
    with make_env(args) as env, make_env(args) as eval_env:
        agent = Agent(args, env, device)
        buffer = ReplayBuffer(args, device)
        update = compiled(agent.update, args, device)
        with Run(args, args.total_timesteps, "step", agent=agent, buffer=buffer) as run:
            done = True
            while not run.finished:
                if done:
                    obs, rng = run.start_episode(env)
                    buffer.add_frame(obs, run.episode)
                action, lives = agent.act(obs, rng, exploration=1.0), env.get_wrapper_attr("ale").lives()
                obs, reward, terminated, truncated, info = env.step(action)
                # A lost life stops bootstrapping, but the game goes on. A time limit is not terminal.
                buffer.add(action, min(max(float(reward), -1), 1), obs, terminated or info["lives"] < lives)
                done = terminated or truncated
                run.count_step(obs, reward, done, info)

                if run.step > args.learning_starts and run.step % args.train_frequency == 0:
                    progress = (run.step - args.learning_starts) / (args.total_timesteps - args.learning_starts)
                    beta = args.prioritized_replay_beta + (1 - args.prioritized_replay_beta) * progress
                    slots = buffer.sample(args.batch_size, rng)
                    losses, metrics = update(buffer.batch(slots, beta), agent.noise(rng, 3))
                    run.record(metrics | {"charts/beta": beta})
                    buffer.prioritize(slots, losses)
                if run.step % args.target_network_frequency == 0:
                    agent.copy_target()
                if run.evaluation_due:
                    run.log(evaluate(agent, eval_env, args, run.step))
                lcr_due = run.step > args.learning_starts and run.step % args.lcr_batch_size == 0
                if args.lcr and lcr_due and not run.finished:  # so that model.pt is the agent last evaluated
                    run.log(apply_lcr(agent, buffer, args, run.step))
                run.end_step(done)
            run.complete()
    return run.dir


def main() -> None:
    try:
        train(tyro.cli(Args))
    except (RunError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
