#!/usr/bin/env bash
# A first figure in a few minutes: DQN with and without LCR on CartPole, for a quarter of the paper's episodes.
source "$(dirname "$0")/common.sh"

sweep 4 CartPole-v1 "--total-episodes ${BUDGET:-250}" dqn_lcr_classic.py "dqn_lcr_classic.py --no-lcr"
draw report
