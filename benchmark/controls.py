"""Two controls that tell LCR's effects apart. Each is a script's own training, with `lcr_update` replaced.

python -m benchmark.controls shuffled sac_lcr_mujoco --env-id Hopper-v4   # neighbours from anywhere in the batch
python -m benchmark.controls shrunk sac_lcr_mujoco --env-id Hopper-v4     # LCR's shrinking, and nothing else
"""

import functools
import importlib
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import tyro
from numpy.random import Generator
from torch import Tensor

Update = Callable[..., dict[str, float]]
SCRIPTS = "sac_lcr_mujoco", "sac_lcr_robosuite", "dqn_lcr_minigrid", "rainbow_lcr_atari"  # those whose φ is a ReLU's


def shuffled(
    lcr_update: Update, encode: Any, params: Any, neighbors: Tensor, steps: int, rate: float, rng: Generator, *rest: Any
) -> dict[str, float]:
    """LCR on the same states in a random order, so that a state's neighbours have nothing to do with it."""
    order = torch.from_numpy(rng.spawn(1)[0].permutation(len(neighbors)))  # a child stream leaves W's draw as it is
    return lcr_update(lambda: encode()[order], params, neighbors, steps, rate, rng, *rest)


def shrunk(lcr_update: Update, encode: Any, params: Iterable[Tensor], *rest: Any) -> dict[str, float]:
    """Find out how far LCR would shrink φ, undo it, and scale the encoder's last layer by that factor."""
    params = list(params)
    kept = [param.detach().clone() for param in params]
    ratio = lcr_update(encode, params, *rest)["lcr/feature_norm_ratio"]
    with torch.no_grad():
        for param, value in zip(params, kept, strict=True):
            param.copy_(value)
        for param in params[-2:]:  # its weight and bias: a ReLU passes their scale on to φ
            param.mul_(ratio)
    return {"lcr/feature_norm_ratio": ratio}


CONTROLS: dict[str, Update] = {"shuffled": shuffled, "shrunk": shrunk}


def train(control: str, script: Any, args: Any) -> Path:
    script.require(args.lcr, "a control replaces LCR, so it cannot take --no-lcr")
    args.exp_name += f"_{control}"  # a report tells arms apart by their settings, and so does a resume
    with mock.patch.object(script, "lcr_update", functools.partial(CONTROLS[control], script.lcr_update)):
        return script.train(args)


def main(argv: list[str]) -> None:
    if len(argv) < 2 or argv[0] not in CONTROLS or argv[1] not in SCRIPTS:
        sys.exit(f"usage: python -m benchmark.controls {{{','.join(CONTROLS)}}} {{{','.join(SCRIPTS)}}} [its flags]")
    script = importlib.import_module(argv[1])
    try:
        train(argv[0], script, tyro.cli(script.Args, args=argv[2:]))
    except (script.RunError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
