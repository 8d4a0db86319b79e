#!/usr/bin/env bash
# Figure 6: Rainbow with and without LCR for 5M frames. A finished run's 7 GB checkpoint is removed.
source "$(dirname "$0")/common.sh"

sweep 5 "$(echo {Asterix,Breakout,Gopher,MsPacman}NoFrameskip-v4)" "--total-timesteps ${BUDGET:-1250000}" \
  "rainbow_lcr_atari.py --no-keep-checkpoint" "rainbow_lcr_atari.py --no-keep-checkpoint --no-lcr"
draw report
