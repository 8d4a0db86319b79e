#!/usr/bin/env bash
# The controls of docs/analysis.md, beside LCR and its baseline.
source "$(dirname "$0")/common.sh"

compare() {
  sweep "$1" "$2" "$3" "$4.py"{," --no-lcr"} "-m benchmark.controls "{shuffled,shrunk}" $4"
}

compare 10 MiniGrid-FourRooms-7x7-v0 "--observation egocentric --total-episodes ${BUDGET:-5000}" dqn_lcr_minigrid
compare 5 Hopper-v4 "--total-timesteps ${BUDGET:-100000}" sac_lcr_mujoco
draw report
