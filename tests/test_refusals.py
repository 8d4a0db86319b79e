"""Bad input ends in a line or two that name the cause, before a run folder is made."""

import dataclasses
import importlib
import math
import subprocess
import sys

import pytest
from helpers import ROOT, every_script, flags


def refusal(name, extra, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, *flags(name, extra)])
    with pytest.raises(SystemExit) as stop:
        importlib.import_module(name).main()
    assert not list(tmp_path.iterdir())
    assert len(stop.value.code.splitlines()) <= 2
    return stop.value.code


@every_script
@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ("--env-id Nonesuch-v0", "Nonesuch"),
        ("--env-id no_such_module:Task-v0", "no_such_module"),
        ("--device cuda:99", "--device cuda:99"),
        ("--gamma 1.5", "--gamma"),
        ("--buffer-size 1000000000000", "GB"),
    ],
)
def test_faults_common_to_all(name, extra, cause, tmp_path, monkeypatch):
    assert cause in refusal(name, extra, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("name", "extra", "cause"),
    [
        ("sac_lcr_mujoco", "--env-id Hopper-v2", "use Hopper-v4"),
        ("atc_baseline", "--env-id Ant-v3", "use Ant-v4"),
        ("sac_lcr_mujoco", "--env-id CartPole-v1", "continuous"),
        ("sac_lcr_mujoco", "--buffer-size 39", "--lcr-batch-size"),
        ("sac_lcr_mujoco", "--alpha 0", "--alpha"),
        ("sac_lcr_mujoco", "--hidden-sizes", "--hidden-sizes"),
        ("dqn_lcr_classic", "--env-id Pendulum-v1", "discrete"),
        ("dqn_lcr_classic", "--env-id FrozenLake-v1", "vector observations"),
        ("dqn_lcr_minigrid", "--env-id CartPole-v1", "not a MiniGrid task"),
        ("rainbow_lcr_atari", "--env-id CartPole-v1", "not an Atari game"),
        ("rainbow_lcr_atari", "--v-min 10", "--v-min"),
    ],
)
def test_faults_of_one_script(name, extra, cause, tmp_path, monkeypatch):
    assert cause in refusal(name, extra, tmp_path, monkeypatch)


@every_script
def test_every_number_is_checked(name):
    script = importlib.import_module(name)
    for field in dataclasses.fields(script.Args):
        for value in [-math.inf, math.inf, math.nan] if field.type in (int, float) else []:
            with pytest.raises(script.RunError, match=f"--{field.name.replace('_', '-')}"):
                script.Args(**{field.name: value})


@pytest.mark.parametrize(
    ("name", "package", "extra"),
    [
        ("sac_lcr_mujoco", "mujoco", "mujoco"),
        ("sac_lcr_robosuite", "robosuite", "robosuite"),
        ("dqn_lcr_minigrid", "minigrid", "minigrid"),
        ("rainbow_lcr_atari", "ale_py", "atari"),
    ],
)
def test_a_missing_package_names_the_install_command(name, package, extra, tmp_path):
    code = f"import sys; sys.modules[{package!r}] = None; sys.path.append({str(ROOT)!r}); import {name}; {name}.main()"
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert f"pip install '.[{extra}]'" in result.stderr
    assert len(result.stderr.splitlines()) <= 2
    assert not list(tmp_path.iterdir())
