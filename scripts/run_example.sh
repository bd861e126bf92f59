#!/usr/bin/env bash
# Trains a small transformer whose layers live on different ranks, after setting up an environment
# for it (see environment.sh for MPI and PYTHON).
#
#   run_example.sh [OPTION...]
#
#   -n RANKS               how many ranks share the model's 8 layers (default: 2)
#   --steps N              how many steps to train in all (default: 200)
#   --device cuda          train on the GPUs, which the ranks take in turn
#   --text FILE            the text to learn (default: Python's own help topics)
#   --checkpoint DIR       save here, also on SIGUSR1 and SIGTERM, and resume from here
#   --checkpoint-every N   steps between saves (default: 50)
#   --log-every N          print the loss of every Nth step
#   --sample N             characters to write at the end (default: 200)
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

ranks=2 options=()
while (($#)); do
    case $1 in
    -n)
        ranks=${2:-}
        [[ $ranks =~ ^[1-9][0-9]*$ ]] || fail "-n takes a number of ranks from 1 up, not '$ranks'"
        shift
        ;;
    -h | --help) sed -n '2,/^set /s/^# \{0,1\}//p' "${BASH_SOURCE[0]}" && exit ;;
    *) options+=("$1") ;;
    esac
    shift
done

set_up examples bs4
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
# `exec`, so that a signal meant for this script reaches the launcher.
exec "$MPIEXEC" -n "$ranks" "$PYTHON" "$ROOT/examples/transformer.py" \
    ${options[@]+"${options[@]}"} </dev/null
