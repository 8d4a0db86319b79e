# Sourced by the runners. They all take these variables, and pass their own arguments on to benchmark.run:
#   SEEDS=3 WORKERS=2 BUDGET=100000 FLAGS="--eval-episodes 5" benchmark/mujoco.sh --slurm --slurm-partition cpu
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ ! -d .venv ] || PATH=$PWD/.venv/bin:$PATH
name=$(basename "$0" .sh)
RUNS=${RUNS:-runs/$name}
OUT=${OUT:-figures/$name}
launcher_flags=(${WORKERS:+--workers "$WORKERS"} --runs-dir "$RUNS" "$@")
failed=0

# Three other values of each of LCR's hyper-parameters. They are our choice.
ablations=("--lcr-gradient-steps "{10,50,500} "--lcr-neighbors "{2,6,20} "--lcr-learning-rate "{1e-5,1e-3,1e-2})
ablations+=("--lcr-batch-size "{500,1000,2500})

# The scale-free loss as one small step at every update, in place of bursts.
every_update="-m benchmark.candidates --lcr-persistent --lcr-batch-size 1 --lcr-gradient-steps 1 --lcr-states 100"
every_update+=" --lcr-stretch 25 --lcr-learning-rate 5e-5"

# sweep SEEDS "ENV IDS" "BUDGET FLAG" ARM...: each arm is a script with its flags.
sweep() {
  local seeds=$1 env_ids=$2 budget=$3 arm commands=()
  shift 3
  for arm; do commands+=("python $arm $budget ${FLAGS:-}"); done
  python -m benchmark.run --num-seeds "${SEEDS:-$seeds}" --env-ids $env_ids --command "${commands[@]}" \
    "${launcher_flags[@]}" || { failed=$?; [ $failed = 1 ] || exit $failed; }  # only failed jobs let us go on
}

# draw MODULE...: run those benchmark modules on the runs, and fail if any job did.
draw() {
  [[ " ${launcher_flags[*]} " != *" --dry-run "* ]] || exit $failed
  for module; do python -m "benchmark.$module" --runs-dir "$RUNS" --out "$OUT"; done
  exit $failed
}
