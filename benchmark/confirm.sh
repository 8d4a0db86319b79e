#!/usr/bin/env bash
# The confirmation of docs/analysis.md: --lcr-variant scale-free and its baseline, on seeds that the search never saw.
source "$(dirname "$0")/common.sh"

variants=(--no-lcr "--lcr-variant scale-free")
steps="--total-timesteps ${BUDGET:-100000}" episodes="--total-episodes ${BUDGET:-5000}"
sweep 5 "Hopper-v4 HalfCheetah-v4 Humanoid-v4 Walker2d-v4" "$steps" "${variants[@]/#/sac_lcr_mujoco.py }"
sweep 10 "MiniGrid-RandomGoal-6x6-v0 MiniGrid-FourRooms-7x7-v0" "$episodes" "${variants[@]/#/dqn_lcr_minigrid.py }"
sweep 10 MiniGrid-FourRooms-7x7-v0 "$episodes" "${variants[@]/#/dqn_lcr_minigrid.py --observation egocentric }"

# The search's one lead, which costs too much time to be the variant.
sweep 5 HalfCheetah-v4 "$steps" "$every_update --lcr-networks critics --lcr-spread 1"
draw report
