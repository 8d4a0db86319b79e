#!/usr/bin/env bash
# Figure 4: SAC, SAC with LCR and SAC with ATC on MuJoCo.
source "$(dirname "$0")/common.sh"

arms=(sac_lcr_mujoco.py "sac_lcr_mujoco.py --no-lcr" atc_baseline.py)
sweep 10 "Hopper-v4 Walker2d-v4 HalfCheetah-v4 Ant-v4 Humanoid-v4" "--total-timesteps ${BUDGET:-1000000}" "${arms[@]}"
sweep 10 HumanoidStandup-v4 "--total-timesteps ${BUDGET:-2000000}" "${arms[@]}"
draw report
