#!/usr/bin/env bash
# Figures 7 and 9-12: LCR's hyper-parameters, one at a time.
source "$(dirname "$0")/common.sh"

arms=(--no-lcr --lcr "${ablations[@]}")
sweep 10 "MiniGrid-RandomGoal-6x6-v0 MiniGrid-FourRooms-7x7-v0" "--total-episodes ${BUDGET:-5000}" \
  "${arms[@]/#/dqn_lcr_minigrid.py }"
sweep 10 "CartPole-v1 Acrobot-v1" "--total-episodes ${BUDGET:-1000}" "${arms[@]/#/dqn_lcr_classic.py }"
draw report
