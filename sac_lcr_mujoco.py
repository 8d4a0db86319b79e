"""Soft Actor-Critic with Locally Constrained Representations (LCR, arXiv:2209.09441) on MuJoCo.

    python sac_lcr_mujoco.py --env-id Hopper-v4            # SAC with LCR
    python sac_lcr_mujoco.py --env-id Hopper-v4 --no-lcr   # the baseline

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


@dataclasses.dataclass
class Args:
    """Train SAC, with or without LCR, on a task with vector observations and bounded continuous actions."""

    env_id: str = "Hopper-v4"  # Gymnasium id; module:Id loads your own environment
    total_timesteps: int = 1_000_000  # environment steps to train for
    seed: int = 1  # seeds the networks, the episodes and every draw
    exp_name: str = ""  # name of this arm (default: sac_lcr or sac)
    run_dir: Path | None = None  # folder to start or resume the run in (default: a new one under runs/)
    device: str = "auto"  # auto, cpu, cuda, cuda:N or mps
    threads: int = 1  # CPU threads for torch
    compile: bool = True  # run the update through torch.compile
    mixed_precision: bool = True  # bfloat16 products in the backward pass, on CPUs that have them
    log_frequency: int = 1_000  # steps between logs of the losses and the speed
    eval_frequency: int = 10_000  # steps between evaluations
    eval_episodes: int = 10  # episodes per evaluation; 0 turns it off
    eval_max_steps: int = 27_000  # cuts off an evaluation episode that the task does not end
    checkpoint_frequency: int = 50_000  # steps between checkpoints, each taken at the next episode's end
    keep_checkpoint: bool = True  # keep checkpoint.pt once the run is complete

    hidden_sizes: tuple[int, ...] = (256, 256)  # hidden layers of the actor and of each critic; the last is φ
    learning_starts: int = 5_000  # steps of random actions before the first update
    buffer_size: int = 1_000_000  # transitions kept for replay
    batch_size: int = 256  # transitions per update
    gamma: float = 0.99  # discount
    tau: float = 0.005  # rate at which the target critics follow the critics
    policy_lr: float = 3e-4  # learning rate of the actor
    q_lr: float = 3e-4  # learning rate of the critics and of α
    alpha: float = 0.05  # entropy weight α; its starting value with --autotune
    autotune: bool = False  # learn α, aiming at an entropy of −1 per action dimension

    lcr: bool = True  # apply LCR
    lcr_variant: Literal["paper", "scale-free"] = "paper"  # scale-free gains nothing by shrinking φ
    lcr_neighbors: int = 10  # K, neighbours per state
    lcr_batch_size: int = 5_000  # B, states per call and steps between calls
    lcr_gradient_steps: int = 100  # gradient steps per call
    lcr_learning_rate: float = 5e-4  # learning rate of the first call
    lcr_lr_decay: float = 0.95  # multiplies that rate after each call

    def __post_init__(self) -> None:
        suffix = {"paper": "", "scale-free": "_scale_free"}[self.lcr_variant]
        self.exp_name = self.exp_name or (f"sac_lcr{suffix}" if self.lcr else "sac")
        require_range(self, 0, 1, "gamma tau policy_lr q_lr lcr_learning_rate lcr_lr_decay")
        require_range(self, 0, math.inf, "seed eval_episodes learning_starts alpha")
        require_range(self, 1, math.inf, "total_timesteps threads hidden_sizes buffer_size batch_size eval_max_steps")
        require_range(self, 1, math.inf, "log_frequency eval_frequency checkpoint_frequency")
        require_range(self, 1, math.inf, "lcr_neighbors lcr_batch_size lcr_gradient_steps")
        require(self.alpha > 0 or not self.autotune, "--autotune needs an --alpha above 0 to start from")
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


def continuous_task(env: gym.Env) -> gym.Env:
    """The same task with float32 observations, and actions in [−1, 1]."""
    states, actions = env.observation_space, env.action_space
    if not (isinstance(actions, gym.spaces.Box) and actions.dtype in (np.float32, np.float64) and actions.is_bounded()):
        raise RunError(f"SAC needs bounded continuous actions, but the action space is {actions}")
    require(isinstance(states, gym.spaces.Box) and len(states.shape) == 1, f"SAC needs vector observations: {states}")
    low, high = actions.low, actions.high

    def rescale(action: np.ndarray) -> np.ndarray:
        return ((high + low) / 2 + (high - low) / 2 * action.reshape(low.shape)).clip(low, high).astype(low.dtype)

    env = gym.wrappers.TransformAction(env, rescale, gym.spaces.Box(-1, 1, (low.size,)))
    return gym.wrappers.TransformObservation(env, lambda obs: np.array(obs, np.float32), None)


def make_env(args: Args, **options: Any) -> gym.Env:
    return continuous_task(gym_make(args.env_id, "mujoco", **options))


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


class Network(nn.Module):
    """An encoder φ of ReLU layers under a linear head: the actor on s, or a critic on (s, a)."""

    def __init__(self, inputs: int, outputs: int, args: Args) -> None:
        super().__init__()
        self.encoder = nn.Sequential()
        for size in args.hidden_sizes:
            self.encoder.extend([Linear(inputs, size, args.mixed_precision), nn.ReLU()])
            inputs = size
        self.head = nn.Linear(inputs, outputs)

    def features(self, x: Tensor) -> Tensor:
        return self.encoder(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x))


def squashed_gaussian(output: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action tanh(μ + σ·noise) and its log-probability, from the actor's output (μ, log σ)."""
    mean, log_std = output.chunk(2, dim=1)
    log_std = log_std.clamp(-20, 2)
    u = mean + log_std.exp() * noise
    log_gaussian = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
    log_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log(1 − tanh²u), finite for any u
    return u.tanh(), (log_gaussian - log_slope).sum(dim=1, keepdim=True)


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


@torch.no_grad()
def follow(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Move the target's weights a fraction `tau` of the way to the source's."""
    for old, new in zip(target.parameters(), source.parameters(), strict=True):
        old.lerp_(new, tau)


class Agent(nn.Module):
    """Soft Actor-Critic (Haarnoja et al., arXiv:1812.05905)."""

    def __init__(self, args: Args, env: gym.Env, device: torch.device) -> None:
        super().__init__()
        self.args, self.device = args, device
        self.obs_size = gym.spaces.flatdim(env.observation_space)
        self.action_size = gym.spaces.flatdim(env.action_space)
        self.actor = Network(self.obs_size, 2 * self.action_size, args)
        self.critics = nn.ModuleList(Network(self.obs_size + self.action_size, 1, args) for _ in range(2))
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(float(args.alpha)).log(), requires_grad=args.autotune)
        self.actor_optimizer = Adam(self.actor.parameters(), args.policy_lr)
        self.critic_optimizer = Adam(self.critics.parameters(), args.q_lr)
        self.alpha_optimizer = Adam([self.log_alpha], args.q_lr)
        self.to(device)

    def noise(self, rng: Generator, *shape: int) -> Tensor:
        return torch.from_numpy(rng.standard_normal((*shape, self.action_size), np.float32)).to(self.device)

    @torch.no_grad()
    def act(self, obs: np.ndarray, rng: Generator, exploration: float) -> np.ndarray:
        """With `exploration` 1, a sample from the policy; with 0, its squashed mean."""
        output = self.actor(torch.from_numpy(obs[None]).to(self.device))
        action, _ = squashed_gaussian(output, exploration * self.noise(rng, 1))
        return action.cpu().numpy()[0]

    def update(self, batch: Tensor, noise: Tensor) -> dict[str, Tensor]:
        """One step for the critics, the actor, α and the targets. `noise` is (2, batch, action)."""
        widths = [self.obs_size, self.action_size, 1, self.obs_size, 1]
        obs, action, reward, next_obs, terminated = batch.split(widths, dim=1)
        alpha = self.log_alpha.detach().exp()

        def min_q(critics: nn.ModuleList, obs: Tensor, action: Tensor) -> Tensor:
            pair = torch.cat([obs, action], dim=1)
            return torch.minimum(critics[0](pair), critics[1](pair))

        with torch.no_grad():
            next_action, next_log_prob = squashed_gaussian(self.actor(next_obs), noise[0])
            next_value = min_q(self.targets, next_obs, next_action) - alpha * next_log_prob
            target = reward + self.args.gamma * (1 - terminated) * next_value
        q1, q2 = (critic(torch.cat([obs, action], dim=1)) for critic in self.critics)
        q1_loss, q2_loss = F.mse_loss(q1, target), F.mse_loss(q2, target)
        self.critic_optimizer.step(torch.autograd.grad(q1_loss + q2_loss, self.critic_optimizer.params))

        new_action, log_prob = squashed_gaussian(self.actor(obs), noise[1])
        actor_loss = (alpha * log_prob - min_q(self.critics, obs, new_action)).mean()
        self.actor_optimizer.step(torch.autograd.grad(actor_loss, self.actor_optimizer.params))

        losses = {"qf1_values": q1.mean(), "qf2_values": q2.mean(), "qf1_loss": q1_loss, "qf2_loss": q2_loss}
        losses |= {"qf_loss": (q1_loss + q2_loss) / 2, "actor_loss": actor_loss, "alpha": alpha}
        if self.args.autotune:
            losses["alpha_loss"] = self.log_alpha * (self.action_size - log_prob.detach().mean())
            self.alpha_optimizer.step(torch.autograd.grad(losses["alpha_loss"], self.alpha_optimizer.params))

        follow(self.targets, self.critics, self.args.tau)
        return {f"losses/{name}": value.detach() for name, value in losses.items()}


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
    """Constrain the actor on s and each critic on (s, a), each with its own W. Returns their mean metrics."""
    obs, actions, episodes = buffer.latest(args.lcr_batch_size)
    pairs = torch.cat([obs, actions], dim=1)
    neighbors, rng = neighbor_indices(episodes, args.lcr_neighbors), generator(args.seed, "lcr", step)
    rate, scale_free = lcr_rate(args, step), args.lcr_variant == "scale-free"

    def constrain(network: Any, inputs: Tensor) -> dict[str, float]:
        params, steps = network.encoder.parameters(), args.lcr_gradient_steps
        return lcr_update(lambda: network.features(inputs), params, neighbors, steps, rate, rng, scale_free)

    @torch.no_grad()
    def mean_q() -> float:
        return torch.cat([critic(pairs) for critic in agent.critics]).mean().item()

    q_before = mean_q()
    results = [constrain(agent.actor, obs), *(constrain(critic, pairs) for critic in agent.critics)]
    metrics = {tag: sum(result[tag] for result in results) / len(results) for tag in results[0]}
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
        with Run(args, args.total_timesteps, "step", agent=agent, buffer=buffer) as run:
            done = True
            while not run.finished:
                if done:
                    obs, rng = run.start_episode(env)
                if run.step < args.learning_starts:
                    action = rng.uniform(-1, 1, agent.action_size)
                else:
                    action = agent.act(obs, rng, exploration=1.0)
                next_obs, reward, terminated, truncated, info = env.step(action)
                buffer.add(obs, action, reward, next_obs, terminated, run.episode)  # a time limit is not terminal
                obs, done = next_obs, terminated or truncated
                run.count_step(obs, reward, done, info)

                if run.step > args.learning_starts:
                    batch = buffer[buffer.sample(args.batch_size, rng)]
                    run.record(update(batch, agent.noise(rng, 2, args.batch_size)))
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
