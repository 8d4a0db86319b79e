"""The contrastive baseline."""

import copy

import numpy as np
import pytest
import torch
from helpers import CPU, series, train

import atc_baseline as atc


def test_loss_and_accuracy_equal_a_loop_and_the_copy_follows_slowly():
    torch.manual_seed(0)
    args = atc.Args(hidden_sizes=(8,), atc_latent_size=4, atc_hidden_size=6)
    contrast = atc.Contrast(atc.Network(3, 1, args).encoder, args).double()
    inputs, later = torch.randn(2, 9, 3).double()
    valid, rows = torch.arange(9) % 4 > 0, [1, 2, 3, 5, 6, 7]
    for _ in range(3):
        losses, hits = [], []
        for i in rows:
            code = contrast.code(inputs[i])
            anchor = contrast.bilinear.weight @ (code + contrast.residual(code))
            scores = {j: (anchor @ contrast.momentum_code(later[j])).item() for j in rows}
            losses.append(np.log(np.exp(list(scores.values())).sum()) - scores[i])
            hits.append(max(scores, key=scores.get) == i)
        old = copy.deepcopy(contrast.momentum_code)
        assert contrast.update(inputs, later, valid).tolist() == pytest.approx([np.mean(losses), np.mean(hits)])
        for before, after, online in zip(
            *(m.parameters() for m in (old, contrast.momentum_code, contrast.code)), strict=True
        ):
            torch.testing.assert_close(after, 0.99 * before + 0.01 * online)
            assert not torch.equal(after, before)
    assert contrast.update(inputs, later, valid & False).tolist() == [0, 0]
    assert all(param.isfinite().all() for param in contrast.parameters())


@pytest.mark.parametrize("shift", [1, 3])
@pytest.mark.parametrize("longest", [6, 40])
def test_no_pair_crosses_an_episode_or_the_write_head(shift, longest):
    rng, steps = np.random.default_rng(shift), []
    buffer = atc.ReplayBuffer(13, atc.make_env(atc.Args(env_id="stub_envs:stub/Box-v0")), CPU)
    for episode in range(12):
        for t in range(rng.integers(1, longest)):
            buffer.add(np.array([episode, t]), np.zeros(2), 0, np.zeros(2), False, episode)
            steps.append([episode, t])
            slots = np.arange(len(buffer))
            later, valid = atc.successors(buffer, slots, shift)
            wanted = buffer[slots][:, :2] + torch.tensor([0, shift])
            assert valid.tolist() == [step in steps for step in wanted.tolist()]
            assert torch.equal(later[valid, :2], wanted[valid])


def test_rate_zero_is_plain_sac_and_the_default_rate_learns(tmp_path):
    baseline = train("sac_lcr_mujoco", tmp_path / "sac", "--no-lcr")
    idle, active = (train("atc_baseline", tmp_path / rate, f"--atc-learning-rate {rate}") for rate in ("0", "0.001"))
    assert [row for row in idle if not row[1].startswith("atc/")] == baseline
    assert series(active, "losses/qf_loss") != series(baseline, "losses/qf_loss")
    assert series(active, "atc/loss")[200] < series(idle, "atc/loss")[200] - 0.3
    assert series(active, "atc/accuracy")[200] > series(idle, "atc/accuracy")[200]
