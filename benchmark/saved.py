"""Rebuild a trained agent from its run folder."""

import dataclasses
import importlib
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from benchmark.curves import read_json


class SavedAgent:
    """The script that trained it must be importable: in the current folder, or installed."""

    def __init__(self, folder: Path, **env_options: Any) -> None:
        try:
            config = read_json(folder / "config.json")
            weights = torch.load(folder / "model.pt", weights_only=True)
            self.script = importlib.import_module(config["script"])
            known = {field.name for field in dataclasses.fields(self.script.Args)}  # benchmark.candidates adds others
            settings = {name: value for name, value in config["args"].items() if name in known}
            self.args = self.script.Args(**settings | {"device": "cpu"})
            self.env: gym.Env = self.script.make_env(self.args, **env_options)
            self.agent = self.script.Agent(self.args, self.env, self.script.set_up_torch(self.args))
            for name, param in self.agent.named_parameters():
                if param.requires_grad:
                    param.detach().copy_(weights[name])
        except Exception as error:  # a damaged file, or the script's own refusal
            sys.exit(f"error: cannot load a trained agent from {folder}: {error!r}")

    @torch.no_grad()
    def features(self, observations: np.ndarray) -> np.ndarray:
        """φ of the Q-network, or of SAC's actor."""
        network = self.agent.actor if hasattr(self.agent, "actor") else self.agent.network
        to_input = getattr(self.script, "pixels", lambda obs, _: torch.from_numpy(obs))
        return network.features(to_input(observations, "cpu")).numpy()
