#!/usr/bin/env bash
# Figure 5: SAC, SAC with LCR and SAC with ATC on robosuite.
source "$(dirname "$0")/common.sh"

sweep 10 "$(echo {Lift,NutAssembly,NutAssemblyRound}-{Panda,Sawyer})" "--total-timesteps ${BUDGET:-250000}" \
  sac_lcr_robosuite.py "sac_lcr_robosuite.py --no-lcr" "atc_baseline.py --eval-episodes 5"  # as many as the other two
draw report
