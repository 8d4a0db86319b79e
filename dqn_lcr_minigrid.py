"""DQN with Locally Constrained Representations (LCR, arXiv:2209.09441) on MiniGrid.

    python dqn_lcr_minigrid.py --env-id MiniGrid-FourRooms-7x7-v0            # DQN with LCR
    python dqn_lcr_minigrid.py --env-id MiniGrid-FourRooms-7x7-v0 --no-lcr   # the baseline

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
from itertools import chain, product
from pathlib import Path
from typing import Any, BinaryIO, Literal, cast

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
    from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX
    from minigrid.core.grid import Grid
    from minigrid.core.mission import MissionSpace
    from minigrid.core.world_object import Goal
    from minigrid.minigrid_env import MiniGridEnv
except ImportError as error:
    sys.exit(f"error: {error}\nRun in the repository: pip install '.[minigrid]'")


@dataclasses.dataclass
class Args:
    """Train DQN, with or without LCR, on a MiniGrid task."""

    env_id: str = "MiniGrid-RandomGoal-6x6-v0"  # also MiniGrid-FourRooms-7x7-v0, other sizes, or any MiniGrid id
    total_episodes: int = 5_000  # episodes to train for
    seed: int = 1  # seeds the networks, the episodes and every draw
    exp_name: str = ""  # name of this arm (default: dqn_lcr or dqn)
    run_dir: Path | None = None  # folder to start or resume the run in (default: a new one under runs/)
    device: str = "auto"  # auto, cpu, cuda, cuda:N or mps
    threads: int = 1  # CPU threads for torch
    compile: bool = True  # run the update through torch.compile
    log_frequency: int = 1_000  # steps between logs of the losses and the speed
    eval_frequency: int = 5_000  # steps between evaluations
    eval_episodes: int = 10  # episodes per evaluation; 0 turns it off
    eval_max_steps: int = 27_000  # cuts off an evaluation episode that the task does not end
    checkpoint_frequency: int = 50_000  # steps between checkpoints, each taken at the next episode's end
    keep_checkpoint: bool = True  # keep checkpoint.pt once the run is complete

    observation: Literal["planes", "codes", "egocentric"] = "planes"  # one-hot grid, raw grid, or raw 7×7 view
    channels: tuple[int, int, int] = (16, 32, 64)  # of the three convolutions, whose flattened output is φ
    hidden_sizes: tuple[int, ...] = (64, 64)  # dense tanh layers after φ
    learning_starts: int = 1_000  # steps before the first update
    buffer_size: int = 10_000  # transitions kept for replay
    batch_size: int = 32  # transitions per update
    gamma: float = 0.99  # discount
    learning_rate: float = 1e-3  # Adam's learning rate
    target_network_frequency: int = 5  # episodes between copies to the target network
    start_e: float = 1.0  # ε in the first episode
    end_e: float = 0.001  # ε in the last episode; it falls geometrically

    lcr: bool = True  # apply LCR
    lcr_variant: Literal["paper", "scale-free"] = "paper"  # scale-free gains nothing by shrinking φ
    lcr_neighbors: int = 10  # K, neighbours per state
    lcr_batch_size: int = 5_000  # B, states per call and steps between calls
    lcr_gradient_steps: int = 100  # gradient steps per call
    lcr_learning_rate: float = 1e-4  # learning rate of the first call
    lcr_lr_decay: float = 1.0  # multiplies that rate after each call

    def __post_init__(self) -> None:
        suffix = {"paper": "", "scale-free": "_scale_free"}[self.lcr_variant]
        self.exp_name = self.exp_name or (f"dqn_lcr{suffix}" if self.lcr else "dqn")
        require_range(self, 0, 1, "gamma learning_rate start_e end_e lcr_learning_rate lcr_lr_decay")
        require_range(self, 0, math.inf, "seed eval_episodes learning_starts")
        require_range(self, 1, math.inf, "total_episodes threads hidden_sizes buffer_size batch_size eval_max_steps")
        require_range(self, 1, math.inf, "target_network_frequency channels")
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


class RandomGoal(MiniGridEnv):
    """An empty room. The agent starts in a corner, and earns +1 at the goal and −0.01 for every other step."""

    OBJECTS = "wall", "goal"  # all that the grid can hold; each gets a plane in the observation

    def __init__(self, size: int = 6, **options: Any) -> None:
        super().__init__(MissionSpace(lambda: "reach the goal"), grid_size=size, max_steps=4 * size**2, **options)
        self.action_space = gym.spaces.Discrete(3)  # left, right, forward

    def _gen_grid(self, width: int, height: int) -> None:
        self.grid = Grid(width, height)
        self.grid.wall_rect(0, 0, width, height)
        self.furnish(width)
        self.place_obj(Goal())  # on any free cell but the agent's

    def furnish(self, size: int) -> None:
        self.agent_pos, self.agent_dir = (1, 1), 0

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, _, terminated, truncated, info = super().step(action)
        return obs, 1.0 if terminated else -0.01, terminated, truncated, info


class FourRooms(RandomGoal):
    """The same task in four rooms, with the doors and the agent's start drawn anew for each episode."""

    def furnish(self, size: int) -> None:
        middle = size // 2
        self.grid.vert_wall(middle, 0)
        self.grid.horz_wall(0, middle)
        for low, high in (1, middle), (middle + 1, size - 1):
            self.grid.set(middle, self.np_random.integers(low, high), None)
            self.grid.set(self.np_random.integers(low, high), middle, None)
        self.place_agent()


for n in range(5, 33):
    gym.register(f"MiniGrid-RandomGoal-{n}x{n}-v0", RandomGoal, kwargs={"size": n, "see_through_walls": True})
    gym.register(f"MiniGrid-FourRooms-{n}x{n}-v0", FourRooms, kwargs={"size": n})


class GridObservation(gym.ObservationWrapper):
    """Observations as float32 arrays of (x, y, channel). MiniGrid's codes for a cell are (object, colour, state)."""

    def __init__(self, env: gym.Env, kind: str) -> None:
        super().__init__(env)
        self.kind, self.world = kind, cast(Any, env.unwrapped)
        # A plane marks the cells where one code has one value. Empty cells get none: dense planes stall learning.
        planes = [(0, OBJECT_TO_IDX[name]) for name in getattr(self.world, "OBJECTS", ())]
        if not planes:  # the library's tasks: every object, every colour but red, closed and locked
            planes = [*product([0], range(2, 10)), *product([1], range(1, 6)), (2, 1), (2, 2)]
        self.codes, self.values = np.array(planes).T
        shape = (self.world.agent_view_size,) * 2
        if kind != "egocentric":
            shape = self.world.width, self.world.height
            self.world.gen_obs = dict  # skips the agent's view, which is most of a step's time
        self.observation_space = gym.spaces.Box(0, 255, (*shape, len(planes) + 4 if kind == "planes" else 3))

    def observation(self, obs: dict[str, Any]) -> np.ndarray:
        if self.kind == "egocentric":
            return obs["image"].astype(np.float32)
        world, (x, y) = self.world, self.world.agent_pos
        cells = [cell.encode() if cell else (OBJECT_TO_IDX["empty"], 0, 0) for cell in world.grid.grid]
        codes = np.frombuffer(bytearray(chain(*cells)), np.uint8).reshape(world.height, world.width, 3).swapaxes(0, 1)
        if self.kind == "codes":
            codes[x, y] = OBJECT_TO_IDX["agent"], COLOR_TO_IDX["red"], world.agent_dir
            return codes.astype(np.float32)
        agent = np.zeros((world.width, world.height, 4), np.float32)  # a plane for each heading
        agent[x, y, world.agent_dir] = 1
        return np.concatenate([codes[:, :, self.codes] == self.values, agent], axis=2)


def make_env(args: Args, **options: Any) -> gym.Env:
    env = gym_make(args.env_id, "minigrid", disable_env_checker=True, **options)
    require(isinstance(env.unwrapped, MiniGridEnv), f"{args.env_id} is not a MiniGrid task")
    return GridObservation(env, args.observation)


def require_memory(size: int) -> None:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    require(size < memory, f"--buffer-size needs {size / 1e9:.1f} GB of memory; this machine has {memory / 1e9:.1f} GB")


class ReplayBuffer:
    """A ring of transitions, each one row of (obs, action, reward, next_obs, terminated) beside its episode number."""

    def __init__(self, capacity: int, env: gym.Env, device: torch.device) -> None:
        obs_size, action_size = (math.prod(space.shape or ()) for space in (env.observation_space, env.action_space))
        self.widths = [obs_size, action_size, 1, obs_size, 1]
        self.capacity, self.device, self.added = capacity, device, 0
        size = capacity * (4 * sum(self.widths) + 8)
        require_memory(size)
        fits_gpu = device.type == "cuda" and size < torch.cuda.mem_get_info(device)[0] / 2
        self.rows = torch.empty(capacity, sum(self.widths), device=device if fits_gpu else "cpu")
        self.episodes = np.zeros(capacity, np.int64)

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(
        self, obs: np.ndarray, action: Any, reward: Any, next_obs: np.ndarray, terminated: bool, episode: int
    ) -> None:
        row = np.concatenate([obs, action, reward, next_obs, terminated], axis=None, dtype=np.float32)
        self.rows[self.added % self.capacity] = torch.from_numpy(row)
        self.episodes[self.added % self.capacity] = episode
        self.added += 1

    def __getitem__(self, slots: np.ndarray) -> Tensor:
        return self.rows.index_select(0, torch.from_numpy(slots).to(self.rows.device)).to(self.device)

    def sample(self, size: int, rng: Generator) -> np.ndarray:
        return rng.integers(len(self), size=size)

    def latest(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """The observations, actions and episode numbers of the last `size` steps, oldest first."""
        slots = np.arange(self.added - size, self.added) % self.capacity
        obs, actions, *_ = self[slots].split(self.widths, dim=1)
        return obs.contiguous(), actions, torch.from_numpy(self.episodes[slots]).to(self.device)

    def state_dict(self) -> dict[str, Any]:
        # Through NumPy, because saving a slice of a tensor would save its unfilled rows too.
        rows, episodes = self.rows[: len(self)].cpu().numpy(), self.episodes[: len(self)]
        return {"added": self.added, "rows": torch.from_numpy(rows), "episodes": torch.from_numpy(episodes)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added = state["added"]
        self.rows[: len(self)], self.episodes[: len(self)] = state["rows"], state["episodes"].numpy()


class Network(nn.Module):
    """Three convolutions, whose flattened output is φ, under dense layers with one Q-value per action."""

    def __init__(self, shape: Any, actions: int, args: Args) -> None:
        super().__init__()
        self.shape, (first, second, third) = shape, args.channels
        # The poolings round up: rounding down would drop the last row and column of an odd grid.
        self.encoder = nn.Sequential(
            *(nn.Conv2d(shape[2], first, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()),
            *(nn.Conv2d(first, second, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()),
            *(nn.Conv2d(second, third, 3, padding=1), nn.ReLU(), nn.Flatten()),
        ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.head, inputs = nn.Sequential(), third * math.ceil(shape[0] / 4) * math.ceil(shape[1] / 4)
        for size in args.hidden_sizes:
            self.head.extend([nn.Linear(inputs, size), nn.Tanh()])
            inputs = size
        self.head.append(nn.Linear(inputs, actions))

    def features(self, obs: Tensor) -> Tensor:
        return self.encoder(obs.reshape(-1, *self.shape).permute(0, 3, 1, 2))

    def forward(self, obs: Tensor) -> Tensor:
        return self.head(self.features(obs))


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


class Agent(nn.Module):
    """Deep Q-learning (Mnih et al., 2015) with a squared TD error."""

    def __init__(self, args: Args, env: gym.Env, device: torch.device) -> None:
        super().__init__()
        self.args, self.device = args, device
        self.obs_size, self.actions = gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space)
        self.network = Network(env.observation_space.shape, self.actions, args)
        self.target = copy.deepcopy(self.network).requires_grad_(False)
        self.optimizer = Adam(self.network.parameters(), args.learning_rate)
        self.to(device)

    def act(self, obs: np.ndarray, rng: Generator, exploration: float) -> int:
        """ε-greedy, with ε = `exploration`."""
        if rng.random() < exploration:
            return int(rng.integers(self.actions))
        with torch.inference_mode():
            return int(self.network(torch.from_numpy(obs.reshape(1, -1)).to(self.device)).argmax())

    def update(self, batch: Tensor) -> dict[str, Tensor]:
        """One step towards r + γ max Q_target(s′, ·)."""
        obs, action, reward, next_obs, terminated = batch.split([self.obs_size, 1, 1, self.obs_size, 1], dim=1)
        with torch.no_grad():
            target = reward + self.args.gamma * (1 - terminated) * self.target(next_obs).amax(dim=1, keepdim=True)
        q_values = self.network(obs).gather(1, action.long())
        loss = F.mse_loss(q_values, target)
        self.optimizer.step(torch.autograd.grad(loss, self.optimizer.params))
        return {"losses/td_loss": loss.detach(), "losses/q_values": q_values.detach().mean()}

    def copy_target(self) -> None:
        self.target.load_state_dict(self.network.state_dict())


def exploration_rate(args: Args, episode: int) -> float:
    progress = episode / max(1, args.total_episodes - 1)
    return args.start_e ** (1 - progress) * args.end_e**progress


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
    """Constrain the online network's convolutions. States repeat on a grid, so each distinct one is encoded once."""
    obs, _, episodes = buffer.latest(args.lcr_batch_size)
    distinct, which = obs.unique(dim=0, return_inverse=True)
    neighbors, rng = neighbor_indices(episodes, args.lcr_neighbors), generator(args.seed, "lcr", step)
    rate, scale_free = lcr_rate(args, step), args.lcr_variant == "scale-free"
    params, steps = agent.network.encoder.parameters(), args.lcr_gradient_steps

    def encode() -> Tensor:
        return F.embedding(which, agent.network.features(distinct))  # features[which], with a deterministic backward

    @torch.no_grad()
    def mean_q() -> float:
        return agent.network.head(encode()).amax(dim=1).mean().item()

    q_before = mean_q()
    metrics = lcr_update(encode, params, neighbors, steps, rate, rng, scale_free)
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
        buffer = ReplayBuffer(args.buffer_size, env, device)
        update = compiled(agent.update, args, device)
        with Run(args, args.total_episodes, "episode", agent=agent, buffer=buffer) as run:
            done = True
            while not run.finished:
                if done:
                    obs, rng = run.start_episode(env)
                    epsilon = exploration_rate(args, run.episode)
                    run.record({"charts/epsilon": epsilon})
                action = agent.act(obs, rng, epsilon)
                next_obs, reward, terminated, truncated, info = env.step(action)
                buffer.add(obs, action, reward, next_obs, terminated, run.episode)  # a time limit is not terminal
                obs, done = next_obs, terminated or truncated
                run.count_step(obs, reward, done, info)

                if run.step > args.learning_starts:
                    run.record(update(buffer[buffer.sample(args.batch_size, rng)]))
                if done and run.episode % args.target_network_frequency == 0:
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
