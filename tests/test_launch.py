"""The launcher and the shell runners, on real training jobs."""

import importlib
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tyro
from helpers import ROOT, SWEEP_COMMAND, launch, rows, wait_for

from benchmark.controls import CONTROLS
from benchmark.jobs import Job
from benchmark.report import report

ARMS = ["--command", SWEEP_COMMAND, f"{SWEEP_COMMAND} --no-lcr", "--num-seeds", "1", "--workers", "2"]


def processes_using(folder):
    listing = subprocess.run(["ps", "-ww", "-eo", "args"], capture_output=True, text=True, check=True).stdout
    return [line for line in listing.splitlines() if f"--run-dir {folder}" in line]


def test_a_killed_or_interrupted_sweep_ends_with_the_same_table(tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken $(x); y"
    assert launch(whole, *ARMS).wait() == 0

    sweep = launch(broken, *ARMS, start_new_session=True)
    wait_for(lambda: list(broken.glob("*/checkpoint.pt")))
    os.killpg(sweep.pid, signal.SIGKILL)
    sweep.wait()
    sweep = launch(broken, *ARMS)
    wait_for(lambda: sum(log.read_text().count("$ ") for log in broken.glob("*/log.txt")) == 4)
    assert processes_using(broken)
    sweep.terminate()
    assert sweep.wait() == 130
    assert not processes_using(broken)
    assert not list(broken.glob("*/model.pt"))
    assert launch(broken, *ARMS).wait() == 0

    for folder in whole.iterdir():
        assert rows(folder) == rows(broken / folder.name)
    for runs in whole, broken:
        report([runs], runs / "out")
    assert (whole / "out" / "table.csv").read_text() == (broken / "out" / "table.csv").read_text()
    assert (whole / "out" / "lcr-CartPole-v1.png").exists()

    logs = [log.read_text() for log in whole.glob("*/log.txt")]
    assert launch(whole, *ARMS).wait() == 0
    assert [log.read_text() for log in whole.glob("*/log.txt")] == logs


def test_a_failed_job_is_named_and_does_not_stop_the_rest(tmp_path):
    commands = [f"{SWEEP_COMMAND} --gamma 2", f"{SWEEP_COMMAND} --total-episodes 2"]
    sweep = launch(tmp_path, "--command", *commands, "--num-seeds", "1", "--workers", "1", stderr=subprocess.PIPE)
    errors = sweep.communicate()[1]
    assert sweep.returncode == 1
    assert "--gamma must be" in errors.split("FAILED:")[1]
    assert "1 of 2 jobs failed" in errors
    assert len(list(tmp_path.glob("*/model.pt"))) == 1


def test_folders_follow_the_settings_and_not_the_interpreter():
    def folder(command, env_id="a/b:C-v0"):
        return Job.plan(command, env_id, 1, Path("runs")).folder

    assert folder("python x.py --k 1") == folder("/usr/bin/python3  x.py '--k' 1")
    assert (
        len({folder("python x.py --k 1"), folder("python x.py --k -1"), folder("python x.py --k 1", "a_b_C-v0")}) == 3
    )
    assert folder("python x.py --exp-name ../../y").parent == Path("runs")
    with pytest.raises(ValueError, match="leaves out"):
        folder("python x.py --seed=3")


@pytest.mark.parametrize(
    ("runner", "jobs"),
    [
        *{"classic": 40, "minigrid": 40, "mujoco": 180, "robosuite": 180, "atari": 40, "ablations": 560}.items(),
        ("quick", 8),
        ("controls", 40 + 20),
        ("search", 36 + 14 + 1),
        ("confirm", 40 + 60 + 5),
        ("reproduce", 40 + 66 + 72 + 50 + 9 + 2),
    ],
)
def test_runners_plan_the_papers_protocol_with_valid_flags(runner, jobs, tmp_path):
    env = os.environ | {"RUNS": str(tmp_path / "runs"), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    plan = subprocess.check_output([ROOT / "benchmark" / f"{runner}.sh", "--dry-run"], env=env, text=True).splitlines()
    assert len(set(plan)) == jobs
    assert not list(tmp_path.iterdir())
    firsts = [shlex.split(line) for line in plan if f" --seed {101 if runner == 'search' else 1} " in line]
    assert firsts
    for _, script, *flags in firsts:
        if script == "-m":
            script, *flags = flags
        if script == "benchmark.controls":
            control, script, *flags = flags
            assert control in CONTROLS
        args = tyro.cli(importlib.import_module(script.removesuffix(".py")).Args, args=flags)
        if runner == "mujoco":
            assert args.total_timesteps == (2_000_000 if "Standup" in args.env_id else 1_000_000)


def test_a_runner_ends_with_its_figures(tmp_path):
    env = {"RUNS": str(tmp_path), "OUT": str(tmp_path / "out"), "SEEDS": "1", "BUDGET": "10", "FLAGS": "--no-compile"}
    env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run([ROOT / "benchmark" / "quick.sh"], env=os.environ | env, check=True)
    assert "| dqn_lcr | 10 episodes | 1 |" in (tmp_path / "out" / "table.md").read_text()
    assert (tmp_path / "out" / "training.pdf").exists()
