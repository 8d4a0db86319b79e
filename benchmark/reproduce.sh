#!/usr/bin/env bash
# The reduced protocol of docs/results.md: the DQN tasks in full, and the others at a fraction of the paper's length.
source "$(dirname "$0")/common.sh"

sweep 10 "CartPole-v1 Acrobot-v1" "--total-episodes ${BUDGET:-1000}" dqn_lcr_classic.py{," --no-lcr"}

goal=MiniGrid-RandomGoal-6x6-v0 rooms=MiniGrid-FourRooms-7x7-v0 episodes="--total-episodes ${BUDGET:-5000}"
egocentric="dqn_lcr_minigrid.py --observation egocentric"
sweep 10 "$goal $rooms" "$episodes" dqn_lcr_minigrid.py{," --no-lcr"}
sweep 10 $rooms "$episodes" "$egocentric"{," --no-lcr"}
sweep 3 $rooms "$episodes" "dqn_lcr_minigrid.py --observation codes"{," --no-lcr"}
sweep 3 $goal "$episodes" "${ablations[@]/#/dqn_lcr_minigrid.py }"
sweep 3 $rooms "$episodes" "${ablations[@]/#/$egocentric }"

steps="--total-timesteps ${BUDGET:-100000}"
sweep 5 "Hopper-v4 HalfCheetah-v4 Humanoid-v4" "$steps" sac_lcr_mujoco.py{," --no-lcr"} atc_baseline.py
sweep 5 Hopper-v4 "$steps" "sac_lcr_mujoco.py --no-lcr --autotune"
sweep 3 Lift-Panda "$steps" sac_lcr_robosuite.py{," --no-lcr"} "atc_baseline.py --eval-episodes 5"

sweep 1 MsPacmanNoFrameskip-v4 "--total-timesteps ${BUDGET:-500000}" rainbow_lcr_atari.py{," --no-lcr"}
draw report features
