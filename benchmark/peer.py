"""Train Stable-Baselines3 or SBX with one script's settings, for `benchmark.speed`, which runs it in their Python.

python -m benchmark.peer {stable_baselines3,sbx} SCRIPT [the script's flags]
"""

import importlib
import sys
from typing import Any

import torch
import tyro
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor


def main() -> None:
    library, script = map(importlib.import_module, sys.argv[1:3])
    args: Any = tyro.cli(script.Args, args=sys.argv[3:])
    torch.set_num_threads(args.threads)
    policy: dict[str, Any] = {"net_arch": list(args.hidden_sizes)}
    names = "seed", "learning_starts", "buffer_size", "batch_size", "gamma", "device"
    options = {name: getattr(args, name) for name in names} | {"train_freq": 1, "policy_kwargs": policy}

    class GridEncoder(BaseFeaturesExtractor):
        def __init__(self, space: Any) -> None:
            network = script.Network(space.shape, 1, args)
            super().__init__(space, network.head[0].in_features)
            del network.head
            self.network = network

        def forward(self, obs: torch.Tensor) -> torch.Tensor:
            return self.network.features(obs)

    if hasattr(args, "alpha"):
        model = library.SAC("MlpPolicy", script.make_env(args), args.q_lr, ent_coef=args.alpha, **options)
    else:
        if hasattr(args, "channels"):
            policy["features_extractor_class"] = GridEncoder
        elif library.__name__ == "sbx":
            policy["activation_fn"] = importlib.import_module("jax.nn").tanh
        else:
            policy["activation_fn"] = torch.nn.Tanh
        options |= {"exploration_initial_eps": args.start_e, "exploration_final_eps": args.end_e}
        model = library.DQN("MlpPolicy", script.make_env(args), args.learning_rate, **options)

    def log(*_: Any) -> bool:
        if model.num_timesteps % args.log_frequency == 0:
            with (args.run_dir / "metrics.csv").open("a") as file:
                print(f"{model.num_timesteps},charts/SPS,0", file=file)
        return True

    model.learn(10**9, callback=log)


if __name__ == "__main__":
    main()
