#!/usr/bin/env bash
# Figures 7 and 9-12: LCR's hyper-parameters, one at a time. The values around the defaults are our choice.
source "$(dirname "$0")/common.sh"

arms=(--no-lcr --lcr "--lcr-gradient-steps "{10,50,500} "--lcr-neighbors "{2,6,20} "--lcr-learning-rate "{1e-5,1e-3,1e-2})
arms+=("--lcr-batch-size "{500,1000,2500})
sweep 10 "MiniGrid-RandomGoal-6x6-v0 MiniGrid-FourRooms-7x7-v0" "--total-episodes ${BUDGET:-5000}" \
  "${arms[@]/#/dqn_lcr_minigrid.py }"
sweep 10 "CartPole-v1 Acrobot-v1" "--total-episodes ${BUDGET:-1000}" "${arms[@]/#/dqn_lcr_classic.py }"
draw report
