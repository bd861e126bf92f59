#!/usr/bin/env bash
# Runs the tests on other MPI libraries, and on the oldest and newest Python and torch that mpirpc
# supports. CI does not run it. It needs micromamba.
#
#   version_matrix.sh [ENVIRONMENT...] [OPTION...]
#
# With no ENVIRONMENT, it runs all of: oldest, newest, intel. The options are those of
# mpirun_tests.sh, by default `--unit --mpi=2 --jobs -- -m "not any_mpi"`, and `--set-up` only
# installs. Environments are kept in $MATRIX, by default .venv-matrix in the checkout. The last
# lines are the table for docs/cluster.md.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
MATRIX=${MATRIX:-$ROOT/.venv-matrix}
# Open MPI's blocking calls spin. On a busy machine, 10,000 groups would outlast a test's time limit.
export OMPI_MCA_mpi_yield_when_idle=${OMPI_MCA_mpi_yield_when_idle:-1}
# conda-forge's Open MPI 4 prints that it lacks InfiniBand's libraries, where tests expect silence.
export OMPI_MCA_mca_base_component_show_load_errors=0

declare -A FROM_CONDA=(
    [oldest]="python=3.10 openmpi=4.1"
    [newest]="python=3.14 mpich=4"
    [intel]="python=3.12 pytorch=$TORCH=cpu_generic*"
)
# The oldest and newest come from PyPI, with gigabytes of CUDA libraries that torch needs to import.
declare -A FROM_PYPI=([oldest]="torch==2.11.*" [newest]="--upgrade torch" [intel]="impi_rt")

names=()
while (($#)) && [[ $1 != -* ]]; do
    [ -n "${FROM_CONDA[$1]:-}" ] || fail "no environment '$1'; there are: ${!FROM_CONDA[*]}"
    names+=("$1") && shift
done
((${#names[@]})) || names=(oldest newest intel)
stages=${*:-the default stages}
(($#)) || set -- --unit --mpi=2 --jobs -- -m "not any_mpi"
command -v micromamba >/dev/null || fail "this needs micromamba on PATH"

install() {
    local prefix=$MATRIX/$1 conda pypi
    read -ra conda <<<"${FROM_CONDA[$1]}"
    read -ra pypi <<<"${FROM_PYPI[$1]}"
    [ -d "$prefix/conda-meta" ] || micromamba create --yes --quiet --prefix "$prefix" \
        --override-channels -c conda-forge "${conda[@]}" pip || return
    "$prefix/bin/python" -m pip install --quiet --editable "$ROOT[test]" ${pypi[@]+"${pypi[@]}"}
}

versions() {
    "$1" -c 'import platform, torch
from mpirpc._mpi import library
print(platform.python_version(), torch.__version__, library.describe(), sep=" | ")'
}

rows=() failures=0
for name in "${names[@]}"; do
    python=$MATRIX/$name/bin/python result=passed
    if ! install "$name" >&2; then
        rows+=("$name could not be installed") failures=$((failures + 1))
        continue
    fi
    if [ "$1" = --set-up ]; then
        result="not run"
    elif ! PATH=$MATRIX/$name/bin:$PATH PYTHON=$python MPIEXEC='' "$ROOT/scripts/mpirun_tests.sh" "$@"; then
        result=FAILED failures=$((failures + 1))
    fi
    rows+=("| $(versions "$python") | $stages: $result |")
done
printf '%s\n' "" "| Python | torch | MPI | Tests |" "|---|---|---|---|" "${rows[@]}"
((failures == 0))
