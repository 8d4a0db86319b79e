"""Run every command on every task and seed. Repeat the same call after any interruption.

python -m benchmark.run --env-ids Hopper-v4 --num-seeds 3 --workers 2 --runs-dir runs/hopper \\
    --command "python sac_lcr_mujoco.py" "python sac_lcr_mujoco.py --no-lcr"
"""

import argparse
import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from submitit.core.utils import FailedJobError
from tqdm import tqdm

from benchmark.jobs import Job
from benchmark.slurm import run_on_slurm

CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def parse() -> tuple[argparse.Namespace, list[Job]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--env-ids", nargs="+", required=True, help="tasks")
    add("--command", nargs="+", action="extend", required=True, help="one quoted command per arm")
    add("--num-seeds", type=int, default=3, help="seeds per task and arm (default: 3)")
    add("--start-seed", type=int, default=1, help="the first seed (default: 1)")
    add("--workers", type=int, help="jobs at a time (default: one per GPU, else one per core; 256 on Slurm)")
    add("--runs-dir", type=Path, default=Path("runs"), help="folder of the run folders (default: runs)")
    add("--dry-run", action="store_true", help="list the jobs and run nothing")
    add("--slurm", action="store_true", help="submit the jobs as a Slurm array, and wait for them")
    add("--slurm-partition", help="partition (default: the cluster's)")
    add("--slurm-time", type=int, default=240, help="minutes until a job is requeued (default: 240)")
    add("--slurm-mem", default="10G", help="memory per job (default: 10G)")
    add("--slurm-cpus", type=int, default=1, help="cores per job (default: 1)")
    add("--slurm-gpus", type=int, default=0, help="GPUs per job (default: 0)")
    args = parser.parse_args()
    if args.num_seeds < 1 or args.start_seed < 0 or (args.workers is not None and args.workers < 1):
        parser.error("--num-seeds and --workers must be at least 1, and --start-seed at least 0")
    seeds = range(args.start_seed, args.start_seed + args.num_seeds)
    try:  # seed by seed, so that an unfinished sweep has the same seeds for every arm
        jobs = [Job.plan(c, env, seed, args.runs_dir) for seed in seeds for env in args.env_ids for c in args.command]
    except ValueError as error:
        parser.error(f"--command: {error}")
    for program in {job.command[0] for job in jobs} | ({"sbatch"} if args.slurm and not args.dry_run else set()):
        if not shutil.which(program):
            parser.error(f"{program}: no such program")
    return args, list({job.folder: job for job in jobs}.values())


def run_here(jobs: list[Job], workers: int | None) -> Iterator[Job]:
    """Yield each job as it ends. Closing the iterator stops the rest."""
    count = torch.cuda.device_count()
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]
    workers = workers or len(gpus) or CORES
    waiting = list(jobs)
    running: dict[int, tuple[Job, subprocess.Popen]] = {}
    try:
        while waiting or running:
            for slot in range(workers):
                if slot in running and running[slot][1].poll() is not None:
                    yield running.pop(slot)[0]
                if slot not in running and waiting:
                    job, gpu = waiting.pop(0), {"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]} if gpus else {}
                    running[slot] = job, job.start(max(1, CORES // workers), **gpu)
            time.sleep(0.1)
    finally:
        for _, process in running.values():
            process.kill()  # a run is safe to kill at any moment
            process.wait()


def main() -> None:
    args, jobs = parse()
    if args.dry_run:
        print(*(f"{shlex.join(job.command)}{'  # complete' * job.complete}" for job in jobs), sep="\n")
        return
    waiting = [job for job in jobs if not job.complete]
    ending: Any = run_here(waiting, args.workers)
    if args.slurm and waiting:
        resources = {"partition": args.slurm_partition, "time": args.slurm_time, "mem": args.slurm_mem}
        resources |= {"gpus_per_node": args.slurm_gpus or None, "array_parallelism": args.workers or 256}
        ending = run_on_slurm(waiting, args.runs_dir / "slurm", args.slurm_cpus, **resources)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.closing(ending):
            for job in tqdm(ending, initial=len(jobs) - len(waiting), total=len(jobs), unit="job"):
                tqdm.write(f"{'done' if job.complete else 'FAILED'}: {job.folder}")
    except KeyboardInterrupt:
        print("interrupted: the same command resumes the sweep", file=sys.stderr)
        sys.exit(130)
    except (OSError, FailedJobError) as error:
        sys.exit(f"error: {error}")
    failed = [job for job in jobs if not job.complete]
    for job in failed:
        print(f"\nFAILED: {job.log}", *job.last_lines(), sep="\n    ", file=sys.stderr)
    sys.exit(f"{len(failed)} of {len(jobs)} jobs failed" if failed else 0)


if __name__ == "__main__":
    main()
