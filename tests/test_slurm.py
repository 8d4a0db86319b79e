"""The launcher against a real one-node Slurm on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from helpers import SWEEP_COMMAND, launch, rows, train, wait_for

pytestmark = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("slurmd"), reason="needs root and slurmd")

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={home}/munge.socket,cred_expire=5
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
KillWait=1
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000
PartitionName=small Nodes=ALL State=UP
"""


def output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def cluster(monkeypatch):
    with tempfile.TemporaryDirectory() as home, socket.socket() as one, socket.socket() as two:
        ports = [s.bind(("127.0.0.1", 0)) or s.getsockname()[1] for s in (one, two)]
        one.close(), two.close()
        Path(home, "slurm.conf").write_text(
            CONFIG.format(host=socket.gethostname().split(".")[0], home=home, ports=ports)
        )
        monkeypatch.setenv("SLURM_CONF", f"{home}/slurm.conf")
        Path(home, "key").write_bytes(os.urandom(128))
        files = [f"--{name}-file={home}/{name}" for name in ("key", "pid", "seed")]
        daemons = [subprocess.Popen(["munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files])]
        try:
            wait_for(Path(home, "munge.socket").exists)
            daemons += [subprocess.Popen([daemon, "-D"]) for daemon in ("slurmctld", "slurmd")]
            wait_for(lambda: output("sinfo", "--noheader", "--format=%t") == "idle")
            yield
            output("scancel", "--user=root")
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


def test_an_array_runs_and_a_requeued_job_resumes(cluster, tmp_path):
    runs, resources = tmp_path / "runs", ["--slurm", "--slurm-partition", "small", "--slurm-mem", "1G"]
    sweep = launch(runs, "--command", f"{SWEEP_COMMAND} --total-episodes 120", "--num-seeds", "2", *resources)
    try:
        (checkpoint,) = wait_for(lambda: list(runs.glob("*__1/checkpoint.pt")))
        task = output("squeue", "--noheader", "--format=%F").split()[0] + "_0"
        subprocess.run(["scontrol", "requeue", task], check=True)
        assert sweep.wait(240) == 0
    finally:
        sweep.terminate()
    starts = [
        int(text.split()[0]) for text in checkpoint.with_name("log.txt").read_text().split("starting at step ")[1:]
    ]
    assert len(starts) == 2
    assert 0 == starts[0] < starts[1] < rows(checkpoint.parent)[-1][0]
    assert rows(checkpoint.parent) == train("dqn_lcr_classic", tmp_path / "whole", "--total-episodes 120")
    assert len(list(runs.glob("*/model.pt"))) == 2

    sweep = launch(tmp_path / "stopped", "--command", f"{SWEEP_COMMAND} --total-episodes 9999", *resources)
    wait_for(lambda: list((tmp_path / "stopped").glob("*/log.txt")))
    sweep.terminate()
    assert sweep.wait() == 130
    wait_for(lambda: not output("squeue", "--noheader"))
