#!/usr/bin/env bash
# The search of docs/analysis.md. Its seeds start at 101, so that those from 1 can confirm its choice.
source "$(dirname "$0")/common.sh"
launcher_flags=(--start-seed 101 "${launcher_flags[@]}")

steps="--total-timesteps ${BUDGET:-50000}" plain="sac_lcr_mujoco.py --no-lcr" bursts="-m benchmark.candidates"
critics="$every_update --lcr-networks critics"

sweep 2 "HalfCheetah-v4 Hopper-v4 Humanoid-v4" "$steps" "$plain" "$bursts"{," --lcr-spread 1"} "$every_update" \
  "$critics --lcr-"{past-only,"spread 1"}
sweep 2 HalfCheetah-v4 "$steps" "$bursts --lcr-stretch 50" "$critics"{," --lcr-same-action"} \
  "$every_update --lcr-"{"networks actor",past-only,"head "{mlp,decoder}}
sweep 1 Humanoid-v4 "$steps" "$every_update --lcr-head decoder"
draw report
