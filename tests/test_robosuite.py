"""The robosuite adapter, on the real simulator."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, needs_robosuite, series, train

import sac_lcr_robosuite as script

pytestmark = needs_robosuite


@pytest.mark.parametrize("robot", ["Panda", "Sawyer"])
@pytest.mark.parametrize("task", ["Lift", "NutAssembly", "NutAssemblyRound"])
def test_the_papers_tasks_train_through_an_lcr_call(task, robot, tmp_path):
    table = train("sac_lcr_robosuite", tmp_path, f"--env-id {task}-{robot} --total-timesteps 41")
    assert 40 in series(table, "lcr/loss_after")
    assert series(table, "charts/success") == {15: 0, 30: 0}
    assert series(table, "eval/success_rate") == {41: 0}


def test_atc_takes_robosuite_ids_and_imports_robosuite_only_for_them(tmp_path):
    assert series(train("atc_baseline", tmp_path, "--env-id Lift-Sawyer --total-timesteps 30"), "atc/loss")
    code = "import sys, atc_baseline as a; a.make_env(a.Args()); sys.exit('robosuite' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.parametrize("env_id", ["Lift-Panda", "NutAssemblyRound-Sawyer", "Door-Panda"])
def test_an_episode_depends_on_its_seed_alone_and_ends_by_time_limit(env_id):
    def play(env, seed):
        rng = np.random.default_rng(0)
        first, steps = env.reset(seed=seed)[0], [env.step(rng.uniform(-1, 1, 7)) for _ in range(10)]
        assert [step[2:4] for step in steps] == [(False, False)] * 9 + [(False, True)]
        return np.stack([first, *(step[0] for step in steps)])

    used, fresh = (script.make_env(script.Args(env_id=env_id, horizon=10)) for _ in range(2))
    first, second = play(used, 1), play(used, 2)
    assert (second == play(fresh, 2)).all()
    assert (first[0, :3] != second[0, :3]).any() or (first[1, :3] != second[1, :3]).any()  # the object moved


def test_a_lifted_cube_is_a_success_until_the_next_reset():
    env = script.make_env(script.Args())
    env.reset(seed=0)
    env.unwrapped.simulation.sim.data.set_joint_qpos("cube_joint0", [0.2, 0.2, 1.2, 1, 0, 0, 0])
    assert all(env.step(np.zeros(7))[4]["is_success"] for _ in range(20))
    env.reset(seed=0)
    assert not env.step(np.zeros(7))[4]["is_success"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_over_200_resets():
    env, pages = script.make_env(script.Args()), []
    for seed in range(220):
        env.reset(seed=seed)
        env.step(np.zeros(7))
        pages.append(int(Path("/proc/self/statm").read_text().split()[1]))
    assert (pages[-1] - pages[20]) * 4096 < 10e6


@pytest.mark.parametrize(("env_id", "listed"), [("Lfit-Panda", "Lift, Stack"), ("Lift-Baxter", "Panda, Sawyer")])
def test_a_wrong_task_or_robot_lists_the_right_ones(env_id, listed):
    with pytest.raises(script.RunError, match=listed):
        script.make_env(script.Args(env_id=env_id))
