#!/usr/bin/env bash
# Runs the benchmarks and rewrites the figures in docs/performance.md and benchmarks/README.md.
# Run nothing else meanwhile.
#
#   benchmark.sh [SECTION...]      by default all, on MPICH, and then RPC on Open MPI
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

report() (
    set_up examples,plots bs4 matplotlib
    "$PYTHON" "$ROOT/benchmarks/report.py" "$@"
)

report "$@"
if (($# == 0)) && [ -z "${PYTHON:-}" ]; then
    MPI=openmpi report rpc-openmpi
fi
