"""Run jobs as a Slurm array."""

import getpass
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import submitit

from benchmark.jobs import Job


class Task(submitit.helpers.Checkpointable):
    """Being Checkpointable makes submitit requeue it at the time limit. The script then resumes by itself."""

    def __call__(self, job: Job, threads: int) -> int:
        return job.start(threads).wait()


def run_on_slurm(jobs: list[Job], folder: Path, cpus: int, **resources: Any) -> Iterator[Job]:
    """Yield each job as it leaves the queue. Closing the iterator cancels the rest."""
    executor = submitit.SlurmExecutor(folder, max_num_timeout=100)
    executor.update_parameters(job_name="lcr", cpus_per_task=cpus, **resources)
    tasks = executor.map_array(Task(), jobs, [cpus] * len(jobs))
    waiting = {task.job_id: job for task, job in zip(tasks, jobs, strict=True)}
    try:
        while waiting:
            time.sleep(5)
            # The queue decides, because submitit takes a task that was stopped for a requeue as done.
            command = ["squeue", "--noheader", "--array", "--format=%i", f"--user={getpass.getuser()}"]
            queue = subprocess.run(command, capture_output=True, text=True)
            if queue.returncode == 0:
                for task_id in waiting.keys() - set(queue.stdout.split()):
                    yield waiting.pop(task_id)
    finally:
        if waiting:
            subprocess.run(["scancel", *waiting], check=True)
