"""Evaluate a saved agent and record a video of it.

python -m benchmark.watch runs/my-run --video hopper.mp4
"""

import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import imageio.v2 as imageio
import tyro

from benchmark.saved import SavedAgent


def camera(env: Any, stack: contextlib.ExitStack) -> tuple[Callable[[], Any], float]:
    """A function that draws the environment, and the number of steps in a second."""
    if not hasattr(env.unwrapped, "simulation"):
        return env.render, 15 if hasattr(env.unwrapped, "ale") else env.metadata.get("render_fps", 30)
    import mujoco  # robosuite trains without cameras, so draw its model directly

    sim, options = env.unwrapped.simulation.sim, mujoco.MjvOption()
    options.geomgroup[0] = options.sitegroup[:] = 0  # hide the collision shapes and the markers
    renderer = stack.enter_context(mujoco.Renderer(sim.model._model, 480, 480))

    def draw() -> Any:
        renderer.update_scene(sim.data._data, "frontview", options)
        return renderer.render()

    return draw, env.unwrapped.simulation.control_freq


def watch(run_dir: Path, /, episodes: int = 3, video: Path | None = None) -> None:
    """Print a saved agent's evaluation return.

    Args:
        run_dir: folder of a complete run
        episodes: episodes to play
        video: a new .mp4 file to record them in
    """
    if episodes < 1:
        sys.exit("error: --episodes must be at least 1")
    if video and (video.suffix != ".mp4" or video.exists()):
        sys.exit(f"error: --video must be an .mp4 file that does not exist yet, not {video}")
    if video and sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")  # needs no display
    saved = SavedAgent(run_dir, render_mode="rgb_array" if video else None)
    saved.args.eval_episodes = episodes
    with contextlib.ExitStack() as stack:
        env = stack.enter_context(saved.env)
        if video:
            video.parent.mkdir(parents=True, exist_ok=True)
            draw, fps = camera(env, stack)
            writer: Any = stack.enter_context(imageio.get_writer(video, fps=fps, macro_block_size=2))

            def record(obs: Any) -> Any:
                writer.append_data(draw())
                return obs

            env = gym.wrappers.TransformObservation(env, record, None)
        for tag, value in saved.script.evaluate(saved.agent, env, saved.args, step=0).items():
            print(f"{tag} {value:.6g}")


if __name__ == "__main__":
    tyro.cli(watch)
