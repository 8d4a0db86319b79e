#!/usr/bin/env bash
# Figures 2, 3 and 8: DQN with and without LCR on the two grid tasks, its t-SNE and the linear probe.
source "$(dirname "$0")/common.sh"

sweep 10 "MiniGrid-RandomGoal-6x6-v0 MiniGrid-FourRooms-7x7-v0" "--total-episodes ${BUDGET:-5000}" \
  dqn_lcr_minigrid.py "dqn_lcr_minigrid.py --no-lcr"
draw report features
