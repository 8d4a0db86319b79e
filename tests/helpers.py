"""Small but real runs of every script."""

import csv
import importlib
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import tyro

ROOT = Path(__file__).parent.parent
CPU = torch.device("cpu")

COMMON = "--device cpu --learning-starts 20 --buffer-size 90 --log-frequency 10 --checkpoint-frequency 30"
COMMON += " --eval-frequency 50 --eval-episodes 1 --eval-max-steps 10"
LCR = "--lcr-batch-size 40 --lcr-gradient-steps 3 --lcr-lr-decay 0.5"
SAC = "--total-timesteps 200 --hidden-sizes 32 32 --batch-size 64 --autotune"
FLAGS = {
    "sac_lcr_mujoco": f"{SAC} {LCR}",
    "sac_lcr_robosuite": f"{SAC} {LCR} --horizon 15",
    "atc_baseline": f"{SAC} --atc-latent-size 8 --atc-hidden-size 8",
    "dqn_lcr_classic": f"--total-episodes 16 {LCR}",
    "dqn_lcr_minigrid": f"--total-episodes 12 --env-id MiniGrid-RandomGoal-5x5-v0 --end-e 0.5 {LCR}",
    "rainbow_lcr_atari": f"--total-timesteps 200 --env-id ALE/MsPacman-v5 --max-episode-steps 35 {LCR}"
    " --hidden-size 8 --batch-size 4 --target-network-frequency 30",
}
NAMES = list(FLAGS)

needs_robosuite = pytest.mark.skipif(not importlib.util.find_spec("robosuite"), reason="run `make robosuite` first")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def over(names):
    cases = [pytest.param(name, marks=needs_robosuite if "robosuite" in name else ()) for name in names]
    return pytest.mark.parametrize("name", cases)


every_script = over(NAMES)
every_lcr_script = over([name for name in NAMES if "lcr" in name])


def flags(name, extra=""):
    return f"{COMMON} {FLAGS[name]} {extra}".split()


def configure(name, extra=""):
    script = importlib.import_module(name)
    return script, tyro.cli(script.Args, args=flags(name, f"--no-compile {extra}"))


def train(name, folder, extra=""):
    """Train eagerly in this process, and return the logged rows."""
    script, args = configure(name, extra)
    args.run_dir = folder
    return rows(script.train(args))


def rows(folder):
    """(step, tag, value) for everything logged but timings."""
    with (folder / "metrics.csv").open() as file:
        table = [(int(row["step"]), row["tag"], float(row["value"])) for row in csv.DictReader(file)]
    return [row for row in table if row[1] != "charts/SPS"]


def series(table, tag):
    return {step: value for step, name, value in table if name == tag}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def spy(monkeypatch, owner, attribute):
    """Record the positional arguments of each call, which goes ahead as usual."""
    calls, original = [], getattr(owner, attribute)

    def recorded(*args, **options):
        calls.append(args)
        return original(*args, **options)

    monkeypatch.setattr(owner, attribute, recorded)
    return calls


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)
    return result


SWEEP_COMMAND = " ".join(["python dqn_lcr_classic.py", *flags("dqn_lcr_classic", "--no-compile --total-episodes 60")])


def launch(runs_dir, *arguments, **options):
    command = [sys.executable, "-m", "benchmark.run", "--env-ids", "CartPole-v1", "--runs-dir", runs_dir, *arguments]
    return subprocess.Popen(command, cwd=ROOT, text=True, **options)
