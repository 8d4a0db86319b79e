"""The scale-free forms of LCR that the search chooses among."""

import json

import numpy as np
import pytest
import torch
import tyro
from helpers import CPU, flags, rows, series, train

import sac_lcr_mujoco as sac
from benchmark import candidates
from benchmark.arms import group
from benchmark.curves import digest, read_runs
from benchmark.saved import SavedAgent

NAME = "sac_lcr_mujoco"
PERSISTENT = "--lcr-persistent --lcr-batch-size 1 --lcr-gradient-steps 1 --lcr-stretch 10"


def configure(extra=""):
    return tyro.cli(candidates.Args, args=flags(NAME, f"--no-compile --lcr-states 40 {extra}"))


def run(folder, extra=""):
    return rows(candidates.train(configure(f"--run-dir {folder} {extra}")))


def drop_later_settings(folder):
    config = json.loads((folder / "config.json").read_text())
    del config["args"]["lcr_variant"], config["args"]["lcr_spread"], config["args"]["lcr_same_action"]
    (folder / "config.json").write_text(json.dumps(config))
    return config


def agent_and_buffer(args):
    """130 steps in a buffer of 90. A row starts with its step, and an episode lasts 7."""
    rng = np.random.default_rng(0)
    with sac.make_env(args) as env:
        agent, buffer = candidates.Agent(args, env, CPU), sac.ReplayBuffer(args.buffer_size, env, CPU)
    for step in range(130):
        obs = np.array([step, *rng.normal(size=agent.obs_size - 1)])
        buffer.add(obs, rng.normal(size=agent.action_size), 0, obs, False, step // 7)
    return agent, buffer


@pytest.mark.parametrize("length", [0, 10])
@pytest.mark.parametrize(("extra", "offsets"), [("", [-2, -1, 1, 2]), ("--lcr-past-only", [-4, -3, -2, -1])])
def test_neighbours_stay_within_their_episode_and_stretch(length, extra, offsets):
    args = configure(f"--lcr-neighbors 4 --lcr-stretch {length} {extra}")
    _, buffer = agent_and_buffer(args)
    seen = set()
    for seed in range(100):
        batch, neighbors = candidates.draw(buffer, args, np.random.default_rng(seed))
        steps, expected = batch[:, 0].long(), []
        for stretch in steps.view(-1, length or 40).tolist():
            assert stretch == list(range(stretch[0], stretch[-1] + 1))
            for step in stretch:
                own = [other for other in stretch if other // 7 == step // 7]
                expected.append(np.clip(np.add(step, offsets), own[0], own[-1]).tolist())
        assert steps[neighbors].tolist() == expected
        seen |= set(steps.tolist())
    assert seen == set(range(40 if length else 90, 130))


def test_the_loss_ignores_the_scale_of_the_features_and_of_the_weights():
    agent, _ = agent_and_buffer(configure())
    features, neighbors = torch.tensor([[0.0], [1.0], [5.0]]), sac.neighbor_indices(torch.zeros(3), 2)
    for scale in 1, 0.01:
        loss = agent.constraints[0].loss(None, scale * features, neighbors, scale * torch.tensor([3.0, 1.0]))
        assert loss.item() == pytest.approx((0.25**2 + 0.25**2 + 3**2) / (2**2 + 1**2 + 3**2), rel=1e-4)


@pytest.mark.parametrize("directions", [1, 2, 4])
def test_the_spread_penalty_is_one_over_the_number_of_directions(directions):
    axes = torch.eye(4)[:directions]
    features, neighbors = 7 + 3 * torch.cat([axes, -axes]), sac.neighbor_indices(torch.zeros(2 * directions), 2)
    constraints = (agent_and_buffer(configure(f"--lcr-spread {weight}"))[0].constraints[0] for weight in (0, 3))
    without, penalised = (each.loss(None, features, neighbors, torch.ones(2)).item() for each in constraints)
    assert penalised - without == pytest.approx(3 / directions, rel=1e-4)


def test_a_stretch_keeps_its_first_action_and_the_buffer_is_untouched():
    args, same_args = configure("--lcr-stretch 10"), configure("--lcr-stretch 10 --lcr-same-action")
    agent, buffer = agent_and_buffer(args)
    same, own = (candidates.draw(buffer, each, np.random.default_rng(0))[0] for each in (same_args, args))
    columns = slice(agent.obs_size, agent.obs_size + agent.action_size)
    assert not torch.equal(same, own)
    own[:, columns] = own[::10, columns].repeat_interleave(10, dim=0)
    assert torch.equal(same, own)


@pytest.mark.parametrize("schedule", ["", PERSISTENT])
@pytest.mark.parametrize(("networks", "head"), [("all", "none"), ("actor", "mlp"), ("critics", "decoder")])
def test_a_call_trains_the_chosen_encoders_and_their_heads_alone(schedule, networks, head):
    args = configure(f"{schedule} --lcr-networks {networks} --lcr-head {head}")
    agent, buffer = agent_and_buffer(args)
    before = {name: param.clone() for name, param in agent.named_parameters() if "optimizer" not in name}
    candidates.apply_lcr(agent, buffer, args, 40)
    moved = {name for name, value in before.items() if not torch.equal(value, agent.get_parameter(name))}
    chosen = [name for name in before if ".encoder." in name and name.startswith(("actor", "critics"))]
    expected = {name for name in chosen if networks == "all" or name.startswith(networks)}
    expected |= {name for name in before if name.startswith("constraints") and (schedule or ".head." in name)}
    assert moved == expected


def test_a_lasting_weight_stops_at_zero():
    args = configure(f"{PERSISTENT} --lcr-learning-rate 1")  # Adam's first step is longer than any weight
    agent, buffer = agent_and_buffer(args)
    candidates.apply_lcr(agent, buffer, args, 40)
    assert [each.weights.min().item() for each in agent.constraints] == [0, 0, 0]


def test_the_scripts_variant_is_the_searched_form_with_no_flags(tmp_path):
    searched, shipped = run(tmp_path / "searched"), train(NAME, tmp_path / "shipped", "--lcr-variant scale-free")
    for tag in "lcr/loss_after", "lcr/feature_norm_ratio", "losses/qf_loss":
        assert series(shipped, tag) == pytest.approx(series(searched, tag), rel=1e-3)
        assert len(series(shipped, tag)) >= 4


def test_the_agent_is_the_baseline_until_a_call_changes_it(tmp_path):
    baseline = series(train(NAME, tmp_path / "sac", "--no-lcr"), "losses/qf_loss")
    assert series(run(tmp_path / "idle", f"{PERSISTENT} --lcr-learning-rate 0"), "losses/qf_loss") == baseline
    assert series(run(tmp_path / "active", PERSISTENT), "losses/qf_loss") != baseline


def test_a_trained_candidate_can_be_inspected(tmp_path):
    step = run(tmp_path, PERSISTENT)[-1][0]
    saved, logged = SavedAgent(tmp_path), series(rows(tmp_path), "eval/mean_return")[step]
    assert sac.evaluate(saved.agent, saved.env, saved.args, step)["eval/mean_return"] == logged


def test_a_run_without_the_later_settings_keeps_its_arm_and_its_id(tmp_path):
    for seed, extra in enumerate(["", "", "--lcr-spread 1"]):
        run(tmp_path / str(seed), f"--seed {seed} --total-timesteps 30 {extra}")
    config = drop_later_settings(tmp_path / "0")
    ((plain, spread),) = group(read_runs([tmp_path])[0]).values()
    assert (plain.seeds, spread.label) == ([0, 1], "sac_lcr_candidate lcr_spread=1.0")
    stored = [item for item in plain.settings.items() if item[0] in ("script", *config["args"])]
    assert plain.runs[1].arm_id == digest(sorted(stored))


def test_the_lasting_weights_and_adam_survive_a_resume(tmp_path, monkeypatch):
    extra = f"{PERSISTENT} --lcr-head decoder"
    whole, apply_lcr = run(tmp_path / "whole", extra), candidates.apply_lcr

    def interrupted(agent, buffer, args, step):
        if step == 150:
            raise KeyboardInterrupt
        return apply_lcr(agent, buffer, args, step)

    with monkeypatch.context() as patch, pytest.raises(sac.RunError, match="resumes from step [1-9]"):
        patch.setattr(candidates, "apply_lcr", interrupted)
        run(tmp_path / "resumed", extra)
    drop_later_settings(tmp_path / "resumed")
    with pytest.raises(sac.RunError, match="other settings: lcr_spread=0.0$"):
        run(tmp_path / "resumed", f"{extra} --lcr-spread 1")
    assert run(tmp_path / "resumed", extra) == whole
    with pytest.raises(SystemExit, match="cannot take --no-lcr"):
        candidates.main(["--no-lcr"])
