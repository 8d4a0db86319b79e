"""A run survives being stopped in any way, and its folder is never overwritten."""

import fcntl
import json
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from helpers import ROOT, configure, contents, every_device, every_script, flags, rows, series, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dqn_lcr_classic as dqn
from benchmark.arms import group
from benchmark.curves import read_runs

NAME = "dqn_lcr_classic"


def start(name, folder, extra="", **options):
    """Run a copy of the script, alone in `folder`, as a user would."""
    folder.mkdir(exist_ok=True)
    shutil.copy(ROOT / f"{name}.py", folder)
    command = [sys.executable, f"{name}.py", *flags(name, extra), "--run-dir", "run"]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def finish(process, code=0):
    output = process.communicate()[0]
    assert process.returncode == code, output
    assert "Traceback" not in output
    return output


def signal_after(process, folder, step, number):
    log = folder / "run" / "metrics.csv"
    while not (log.exists() and f"\n{step}," in log.read_text()):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.001)
    process.send_signal(number)


def assert_tensorboard_equals_csv(folder):
    events, table = EventAccumulator(str(folder), {"scalars": 0}).Reload(), rows(folder)
    assert set(events.Tags()["scalars"]) == {tag for _, tag, _ in table} | {"charts/SPS"}
    for tag in {tag for _, tag, _ in table}:
        assert [event.step for event in events.Scalars(tag)] == list(series(table, tag))
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(list(series(table, tag).values()))


@every_script
@every_device
def test_a_killed_run_logs_the_same_numbers(name, device, tmp_path):
    """Compiled, and killed after LCR calls and a buffer wrap, with more of both to come."""
    extra = {"dqn_lcr_classic": "--total-episodes 60", "dqn_lcr_minigrid": "--total-episodes 20"}.get(name, "")
    extra += f" --device {device}"
    output = finish(start(name, tmp_path / "whole", extra))
    assert "Warning" not in output
    assert "WARN" not in output
    process = start(name, tmp_path / "broken", extra)
    signal_after(process, tmp_path / "broken", 300 if "dqn" in name else 110, signal.SIGKILL)
    finish(process, -signal.SIGKILL)
    whole, broken = tmp_path / "whole" / "run", tmp_path / "broken" / "run"
    saved = torch.load(broken / "checkpoint.pt", weights_only=True)["step"]
    assert 40 < saved < rows(whole)[-1][0] - 40
    assert f"starting at step {saved} " in finish(start(name, tmp_path / "broken", extra))
    assert rows(broken) == rows(whole)
    assert (broken / "model.pt").read_bytes() == (whole / "model.pt").read_bytes()
    assert_tensorboard_equals_csv(broken)


def test_two_threads_repeat_exactly_at_the_papers_lcr_batch_size(tmp_path):
    extra = "--threads 2 --learning-starts 4990 --total-timesteps 5010 --buffer-size 5000 --lcr-batch-size 5000"
    extra += " --hidden-sizes 256 256 --checkpoint-frequency 9999 --eval-episodes 0"
    assert train("sac_lcr_mujoco", tmp_path / "a", extra) == train("sac_lcr_mujoco", tmp_path / "b", extra)


def test_ctrl_c_names_the_step_and_the_run_resumes(tmp_path):
    extra = "--no-compile --total-episodes 40"
    process = start(NAME, tmp_path, extra, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler))
    signal_after(process, tmp_path, 110, signal.SIGINT)
    assert "interrupted" in finish(process, 1).split("stopped at step")[1]
    assert train(NAME, tmp_path / "run", extra) == train(NAME, tmp_path / "whole", extra)


@pytest.mark.parametrize(("limit", "extra"), [(30_000, "--buffer-size 5000"), (40_000, "--log-frequency 1")])
def test_a_full_disk_leaves_the_last_checkpoint_whole(limit, extra, tmp_path):
    """The checkpoint reaches the size limit first in one case, and the logs in the other."""
    extra += " --no-compile --total-episodes 60"
    process = start(NAME, tmp_path, extra, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)))
    assert "File too large" in finish(process, 1).split("stopped at step")[1]
    assert torch.load(tmp_path / "run" / "checkpoint.pt", weights_only=True)["step"] > 0
    assert not list((tmp_path / "run").glob("*.partial"))
    assert train(NAME, tmp_path / "run", extra) == train(NAME, tmp_path / "whole", extra)
    assert_tensorboard_equals_csv(tmp_path / "run")


@pytest.mark.parametrize("fault", ["reward", "observation", "loss"])
@pytest.mark.parametrize(("name", "kind"), [("sac_lcr_mujoco", "Box"), (NAME, "Discrete")])
def test_a_non_finite_number_stops_the_run(name, kind, fault, tmp_path):
    with pytest.raises(__import__(name).RunError, match=rf"stopped at step 3[34]: .*{fault} is not finite"):
        train(name, tmp_path, f"--env-id stub_envs:stub/{kind}{fault}-v0 --batch-size 256")
    state = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    assert state["step"] == 30
    assert all(value.isfinite().all() for value in [*state["agent"].values(), state["buffer"]["rows"]])


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("checkpoint.pt", lambda data: data[: len(data) // 2], "checkpoint.pt is damaged"),
        ("checkpoint.pt", lambda data: data.replace(b"\0\0\x80\x3f", b"\0\0\x80\x40", 1), "checkpoint.pt is damaged"),
        ("metrics.csv", lambda data: data[:100], "lost rows"),
        ("config.json", lambda data: data[:100], "config.json is damaged"),
        ("config.json", lambda data: data.replace(b'"format_version": 1', b'"format_version": 9'), "version 9"),
    ],
)
def test_damage_is_reported_and_nothing_is_touched(file, damage, message, tmp_path):
    train(NAME, tmp_path)
    (tmp_path / "model.pt").unlink()
    (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    before = contents(tmp_path)
    with pytest.raises(dqn.RunError, match=message):
        train(NAME, tmp_path)
    assert contents(tmp_path) == before


@every_script
def test_a_folder_is_never_overwritten(name, tmp_path, capsys):
    extra = "--total-episodes 2" if "dqn" in name else "--total-timesteps 30"
    table, before = train(name, tmp_path / "run", extra), contents(tmp_path / "run")
    train(name, tmp_path / "run", f"{extra} --checkpoint-frequency 7")
    assert "already complete" in capsys.readouterr().out
    with pytest.raises(__import__(name).RunError, match="other settings: gamma=0.99, seed=1"):
        train(name, tmp_path / "run", f"{extra} --seed 2 --gamma 0.5")
    with (tmp_path / "run" / "metrics.csv").open("ab") as other:
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(__import__(name).RunError, match="another process"):
            train(name, tmp_path / "run", extra)
    assert contents(tmp_path / "run") == before
    assert train(name, tmp_path / "other", f"{extra} --seed 2") != table

    config = json.loads(before["config.json"])
    assert (config["script"], config["device"], config["versions"]["torch"]) == (name, "cpu", torch.__version__)


def test_a_run_with_no_variant_recorded_is_the_papers(tmp_path):
    for seed, variant in enumerate(["paper", "paper", "scale-free"]):
        train(NAME, tmp_path / str(seed), f"--seed {seed} --lcr-variant {variant}")
    folder = tmp_path / "0"
    table, config = rows(folder), json.loads((folder / "config.json").read_text())
    del config["args"]["lcr_variant"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.pt").unlink()
    with pytest.raises(dqn.RunError, match="other settings: lcr_variant=paper$"):
        train(NAME, folder, "--seed 0 --lcr-variant scale-free --exp-name dqn_lcr")
    assert train(NAME, folder, "--seed 0") == table
    (arms,) = group(read_runs([tmp_path])[0]).values()
    assert {arm.label: arm.seeds for arm in arms} == {"dqn_lcr": [0, 1], "dqn_lcr_scale_free": [2]}


def test_results_without_a_config_are_left_alone(tmp_path):
    (tmp_path / "metrics.csv").write_text("mine")
    with pytest.raises(dqn.RunError, match="no config.json"):
        train(NAME, tmp_path)
    assert contents(tmp_path) == {"metrics.csv": b"mine"}


def test_the_checkpoint_goes_only_on_request(tmp_path):
    train(NAME, tmp_path)
    assert (tmp_path / "checkpoint.pt").exists()
    train(NAME, tmp_path, "--no-keep-checkpoint")
    assert [path.name for path in tmp_path.glob("*.pt")] == ["model.pt"]


def test_default_folders_are_distinct_and_stay_under_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, args = configure(NAME, "--env-id stub_envs:stub/Discrete-v0 --total-episodes 1 --exp-name ../x")
    folders = {dqn.train(args) for _ in range(3)}
    assert len(folders) == 3
    assert all(str(folder).startswith("runs/stub_envs_stub_Discrete-v0__.._x__1__") for folder in folders)


def test_evaluation_does_not_disturb_training(tmp_path):
    table = train("sac_lcr_mujoco", tmp_path / "on", "--total-timesteps 120")
    assert list(series(table, "eval/mean_return")) == [50, 100, 120]
    silent = train("sac_lcr_mujoco", tmp_path / "off", "--total-timesteps 120 --eval-episodes 0")
    assert [row for row in table if not row[1].startswith("eval/")] == silent


def test_evaluation_ends_on_a_task_that_never_does(tmp_path):
    table = train("sac_lcr_mujoco", tmp_path, "--env-id stub_envs:stub/Boxendless-v0 --total-timesteps 30")
    assert series(table, "eval/mean_return") == {30: 10}
