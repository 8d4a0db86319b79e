"""A GPU computes what the CPU does, and repeats itself. test_updates and test_resume have CUDA cases too."""

import dataclasses
import importlib

import numpy as np
import pytest
import torch
from helpers import every_lcr_script, every_script, needs_gpu, over, rows, series, train

pytestmark = needs_gpu


def assert_close(table, expected, last_step):
    table, expected = ([row for row in each if row[0] <= last_step] for each in (table, expected))
    assert [row[:2] for row in table] == [row[:2] for row in expected]
    np.testing.assert_allclose([row[2] for row in table], [row[2] for row in expected], rtol=1e-3, atol=1e-4)


@every_script
def test_cuda_agrees_with_the_cpu_through_updates_and_a_call(name, tmp_path):
    extra = "--no-mixed-precision" * ("dqn" not in name)
    cpu, cuda = (train(name, tmp_path / each, f"{extra} --log-frequency 1 --device {each}") for each in ("cpu", "cuda"))
    assert 40 in series(cuda, "atc/loss" if "atc" in name else "lcr/loss_after")
    assert_close(cuda, cpu, 50)


@every_lcr_script
def test_a_call_at_the_default_sizes_repeats_exactly_on_cuda(name, tmp_path):
    script = importlib.import_module(name)
    size = 1000 if "robosuite" in name else script.Args.lcr_batch_size
    budget = {"total_episodes": 700 if "classic" in name else 120} if "dqn" in name else {"total_timesteps": size + 20}
    args = script.Args(learning_starts=size - 20, lcr_batch_size=size, eval_episodes=0, compile=False, **budget)
    first, second = (script.train(dataclasses.replace(args, run_dir=tmp_path / each)) for each in "ab")
    assert '"device": "cuda:0"' in (first / "config.json").read_text()
    assert size in series(rows(first), "lcr/loss_after")
    assert rows(first) == rows(second)
    assert (first / "model.pt").read_bytes() == (second / "model.pt").read_bytes()


@over(["sac_lcr_mujoco", "atc_baseline", "dqn_lcr_classic"])
def test_a_buffer_too_large_for_cuda_stays_on_the_host(name, tmp_path, monkeypatch):
    on_gpu, asked = train(name, tmp_path / "gpu", "--device cuda"), []
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: asked.append(device) or (0, 0))
    assert train(name, tmp_path / "host", "--device cuda") == on_gpu
    assert asked


@every_script
@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_resumes_on_another_device(name, first, second, tmp_path, monkeypatch, capsys):
    script = importlib.import_module(name)
    with monkeypatch.context() as patch, pytest.raises(script.RunError, match="stopped at step 100"):
        patch.setattr(script, "evaluate", lambda *args: {"eval/mean_return": float("nan") if args[-1] == 100 else 0})
        train(name, tmp_path, f"--device {first}")
    saved = torch.load(tmp_path / "checkpoint.pt", weights_only=True)["step"]
    before = [row for row in rows(tmp_path) if row[0] <= saved]
    table = train(name, tmp_path, f"--device {second}")
    assert f"starting at step {saved} on {second}" in capsys.readouterr().out
    assert table[: len(before)] == before
    assert table[-1][0] > 100
    assert all(weight.is_cpu for weight in torch.load(tmp_path / "model.pt", weights_only=True).values())
