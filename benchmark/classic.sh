#!/usr/bin/env bash
# Appendix C: DQN with and without LCR on classic control.
source "$(dirname "$0")/common.sh"

sweep 10 "CartPole-v1 Acrobot-v1" "--total-episodes ${BUDGET:-1000}" dqn_lcr_classic.py "dqn_lcr_classic.py --no-lcr"
draw report
