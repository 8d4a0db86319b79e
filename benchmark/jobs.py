"""A job: one command on one task with one seed, in a folder that the same job always finds again."""

import dataclasses
import hashlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path


def safe_name(text: str) -> str:
    return re.sub(r"[^\w.-]", "_", text)[:80]


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


@dataclasses.dataclass(frozen=True)
class Job:
    command: tuple[str, ...]
    folder: Path

    @classmethod
    def plan(cls, command: str, env_id: str, seed: int, runs_dir: Path) -> "Job":
        words = shlex.split(command)
        if not words or {"--env-id", "--seed", "--run-dir"} & {word.split("=")[0].replace("_", "-") for word in words}:
            raise ValueError(f"a command names a script, and leaves out --env-id, --seed and --run-dir: {command!r}")
        arm = words[1:] if Path(words[0]).name.startswith("python") else words
        if words[0] == "python":
            words[0] = sys.executable
        title = "_".join(Path(word).name.removesuffix(".py").lstrip("-") for word in arm)
        folder = runs_dir / f"{safe_name(env_id)}__{safe_name(title)}__{digest([env_id, *arm])}__{seed}"
        return cls((*words, "--env-id", env_id, "--seed", str(seed), "--run-dir", str(folder)), folder)

    @property
    def complete(self) -> bool:
        return (self.folder / "model.pt").exists()

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    def start(self, threads: int, **environment: str) -> subprocess.Popen:
        """Start or resume the job. A --threads in its own command wins over `threads`."""
        self.folder.mkdir(parents=True, exist_ok=True)
        commit = subprocess.getoutput("git describe --always --dirty 2>/dev/null")
        with (self.folder / "commit.txt").open("a") as file:
            print(commit, file=file)
        own_threads = any(word.split("=")[0] == "--threads" for word in self.command)
        command = [*self.command, *([] if own_threads else ["--threads", str(threads)])]
        environment = {**os.environ, "OMP_NUM_THREADS": str(threads), "TQDM_MININTERVAL": "30", **environment}
        with self.log.open("a") as log:
            print("$", shlex.join(command), file=log, flush=True)
            return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)

    def last_lines(self) -> list[str]:
        text = self.log.read_text(errors="replace") if self.log.exists() else "it never started"
        return [line for line in text.splitlines() if line.strip()][-5:]
