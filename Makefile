PYTHON ?= python3
SAC_RESULTS = benchmark/results/mujoco benchmark/results/robosuite
PAPER_RESULTS = $(addprefix benchmark/results/,classic minigrid mujoco robosuite atari)
# Arms of the paper's experiments, each pair without LCR and with it. A code stands for an arm's settings.
HOPPER = eea1aac0 6c269fe2
HALFCHEETAH = a7e76f94 8e899a3e
HUMANOID = 5680ef13 72b46422
RANDOMGOAL = 8daba4d9 f8fc25fe
FOURROOMS = fc3d1813 39148891
EGOCENTRIC = bb343348 7e891b61
curves = $(patsubst %,benchmark/results/*/*%*.curves.json,$1)
CONTROL_RESULTS = benchmark/results/controls $(call curves,$(HOPPER) $(EGOCENTRIC))
CONFIRM_RESULTS = benchmark/results/confirm \
	$(call curves,$(HOPPER) $(HALFCHEETAH) $(HUMANOID) $(RANDOMGOAL) $(FOURROOMS) $(EGOCENTRIC))

.PHONY: run test lint figures robosuite

run: .venv/installed
	.venv/bin/python sac_lcr_mujoco.py --env-id Hopper-v4 $(ARGS)

test: .venv/installed
	.venv/bin/pytest -n 2 --dist worksteal $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy *.py benchmark

# Every figure and table of docs/results.md and docs/analysis.md, from the committed measurements.
figures: .venv/installed
	.venv/bin/python -m benchmark.report --runs-dir $(PAPER_RESULTS) --out figures/results
	.venv/bin/python -m benchmark.report --runs-dir benchmark/results/classic benchmark/results/minigrid --out figures/dqn
	.venv/bin/python -m benchmark.report --runs-dir $(SAC_RESULTS) --out figures/sac --baseline sac
	.venv/bin/python -m benchmark.report --runs-dir $(SAC_RESULTS) --out figures/atc --baseline sac_atc
	.venv/bin/python -m benchmark.report --runs-dir benchmark/results/atari --out figures/rainbow --final-fraction 0.5
	.venv/bin/python -m benchmark.report --runs-dir benchmark/results/minigrid --out figures/egocentric \
		--baseline "dqn_lcr observation=egocentric"
	.venv/bin/python -m benchmark.report --runs-dir $(CONTROL_RESULTS) --out figures/controls
	.venv/bin/python -m benchmark.report --runs-dir $(CONTROL_RESULTS) --out figures/controls-dqn-lcr --baseline dqn_lcr
	.venv/bin/python -m benchmark.report --runs-dir $(CONTROL_RESULTS) --out figures/controls-sac-lcr --baseline sac_lcr
	.venv/bin/python -m benchmark.report --runs-dir benchmark/results/search --out figures/search
	.venv/bin/python -m benchmark.report --runs-dir $(CONFIRM_RESULTS) --out figures/confirm
	.venv/bin/python -m benchmark.report --runs-dir $(CONFIRM_RESULTS) --out figures/confirm-halfway --until 0.5
	.venv/bin/python -m benchmark.report --runs-dir $(CONFIRM_RESULTS) --out figures/confirm-float32 \
		--baseline "sac mixed_precision=False"
	.venv/bin/python -m benchmark.features --runs-dir benchmark/results/search --out figures/search --episodes 20 --max-steps 50
	.venv/bin/python -m benchmark.features --runs-dir benchmark/results/confirm --out figures/confirm --episodes 20 --max-steps 50
	.venv/bin/python -m benchmark.features --runs-dir $(PAPER_RESULTS) --out figures/results
	cp figures/dqn/training.png docs/img/dqn-training.png
	cp figures/dqn/sensitivity-*.png docs/img
	cp figures/sac/evaluation.png docs/img/sac-evaluation.png
	cp figures/rainbow/training.png docs/img/rainbow-training.png
	cp figures/controls/training.png docs/img/controls-training.png
	cp figures/confirm/training.png docs/img/confirm-training.png
	cp figures/sac/lcr-Hopper-v4.png docs/img
	cp figures/results/tsne-*RandomGoal*.png figures/results/probe-*RandomGoal*.png docs/img

# robosuite installs an OpenCV that needs libGL over the headless one, so the headless one goes back on top.
robosuite: .venv/installed
	.venv/bin/pip install -r requirements-robosuite.txt
	.venv/bin/pip install --force-reinstall --no-deps -c requirements.txt opencv-python-headless

.venv/installed: requirements.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -r requirements.txt
	touch $@
