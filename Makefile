PYTHON ?= python3

.PHONY: run test lint robosuite

run: .venv/installed
	.venv/bin/python sac_lcr_mujoco.py --env-id Hopper-v4 $(ARGS)

test: .venv/installed
	.venv/bin/pytest -n 2 $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy *.py benchmark

# robosuite installs an OpenCV that needs libGL over the headless one, so the headless one goes back on top.
robosuite: .venv/installed
	.venv/bin/pip install -r requirements-robosuite.txt
	.venv/bin/pip install --force-reinstall --no-deps -c requirements.txt opencv-python-headless

.venv/installed: requirements.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -r requirements.txt
	touch $@
