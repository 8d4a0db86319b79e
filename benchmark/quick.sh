#!/usr/bin/env bash
# A first figure in a few minutes: DQN with and without LCR on CartPole, at the paper's settings.
source "$(dirname "$0")/common.sh"

sweep 3 CartPole-v1 "--total-episodes ${BUDGET:-1000}" dqn_lcr_classic.py "dqn_lcr_classic.py --no-lcr"
draw report
