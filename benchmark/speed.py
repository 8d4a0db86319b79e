"""Time the scripts as users run them, beside Stable-Baselines3 and SBX. Linux only; keep the machine otherwise idle.

python -m benchmark.speed --peers-python .venv-peers/bin/python
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import tyro

ROOT = Path(__file__).parent.parent
SAC = "--no-lcr --learning-starts 300"
DQN = "--no-lcr --learning-starts 300 --start-e 0.05 --end-e 0.05"  # a steady ε, so that every agent acts as often
SB3, SBX = "stable_baselines3", "sbx"
# name: script, flags, steps between clock readings, peers
CASES = {
    "sac-hopper": ("sac_lcr_mujoco", f"{SAC} --env-id Hopper-v4", 50, [SBX, SB3]),
    "sac-humanoid": ("sac_lcr_mujoco", f"{SAC} --env-id Humanoid-v4", 50, [SBX]),
    "sac-ant": ("sac_lcr_mujoco", f"{SAC} --env-id Ant-v5", 50, [SBX]),
    "dqn-cartpole": ("dqn_lcr_classic", f"{DQN} --env-id CartPole-v1", 300, [SBX, SB3]),
    "dqn-acrobot": ("dqn_lcr_classic", f"{DQN} --env-id Acrobot-v1", 300, [SBX, SB3]),
    "dqn-fourrooms": ("dqn_lcr_minigrid", f"{DQN} --env-id MiniGrid-FourRooms-7x7-v0", 100, [SB3]),
    "dqn-doorkey": ("dqn_lcr_minigrid", f"{DQN} --env-id MiniGrid-DoorKey-16x16-v0", 50, [SB3]),
    "sac-lift": ("sac_lcr_robosuite", SAC, 50, []),
    "atc-hopper": ("atc_baseline", "--learning-starts 300", 50, []),
    "rainbow-breakout": ("rainbow_lcr_atari", "--no-lcr --learning-starts 300", 20, []),
}


def clock(process: subprocess.Popen, log: Path) -> Iterator[tuple[int, float]]:
    """The step and the time of each speed row after the first update, as it appears."""
    last = 300
    while process.poll() is None:
        time.sleep(0.005)
        steps = re.findall(r"^(\d+),charts/SPS", log.read_text()[-4000:], re.MULTILINE) if log.exists() else []
        if steps and int(steps[-1]) > last:
            last = int(steps[-1])
            yield last, time.perf_counter()
    sys.exit(f"error: {process.args!r} stopped:\n{log.with_name('output').read_text()[-2000:]}")


def measure(command: list[str], cores: int, seconds: float) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, Path(folder, "output").open("w") as output:
        cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
        command = ["taskset", "-c", cpus, *command, "--threads", str(cores), "--run-dir", folder]
        launched, process = time.perf_counter(), subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output)
        try:
            readings = clock(process, Path(folder, "metrics.csv"))
            (early, started), (first, begun) = next(readings), next(readings)
            last, ended = next(reading for reading in readings if reading[1] > begun + seconds)
            peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]
        finally:
            process.kill()
            process.wait()
    rate = (last - first) / (ended - begun)
    return {"steps/s": rate, "start-up, s": started - launched - (early - 300) / rate, "peak MB": int(peak) / 1e3}


def speed(
    peers_python: Path | None = None,
    cases: tuple[str, ...] = tuple(CASES),
    cores: int = 1,
    device: str = "cpu",
    rounds: int = 3,
    seconds: float = 3.0,
) -> None:
    """Print the medians over rounds of speed, start-up time, peak memory and our speed ÷ each peer's.

    Args:
        peers_python: a Python with benchmark/peers.txt installed (default: time ours alone)
        cases: what to time
        cores: cores for each contender
        device: device for each contender
        rounds: times that the contenders take turns; from 3 up, a cold compiler cache does not reach the median
        seconds: length of each timing, after warm-up
    """
    if not set(cases) <= set(CASES) or rounds < 1 or not 1 <= cores <= len(os.sched_getaffinity(0)):
        sys.exit(f"error: give at least one round, cores that this machine has, and cases from: {' '.join(CASES)}")
    if peers_python and not peers_python.is_file():
        sys.exit(f"error: --peers-python {peers_python} does not exist")
    rows = []
    for case in cases:
        script, flags, period, peers = CASES[case]
        commands = {"ours": [sys.executable, f"{script}.py"]}
        if peers_python:
            commands |= {peer: [str(peers_python.absolute()), "-m", "benchmark.peer", peer, script] for peer in peers}
        common = [*flags.split(), "--log-frequency", str(period), "--eval-episodes", "0", "--device", device]
        for _ in range(rounds):
            results = {name: measure([*command, *common], cores, seconds) for name, command in commands.items()}
            for name, result in results.items():
                ratio = results["ours"]["steps/s"] / result["steps/s"]
                rows.append({"case": case, "contender": name, **result, "ours ÷ it": ratio})
            print(case, {name: round(result["steps/s"]) for name, result in results.items()}, file=sys.stderr)
    print(pd.DataFrame(rows).groupby(["case", "contender"], sort=False).median().round(2).to_string())


if __name__ == "__main__":
    tyro.cli(speed)
