#!/usr/bin/env bash
# Runs the tests, after setting up an environment for them (see environment.sh for MPI and PYTHON).
#
#   mpirun_tests.sh [STAGE...] [-- PYTEST_OPTION...]
#
#   --quick      about two minutes: tests/unit, then RPC, actors and autograd on 2 ranks, without
#                the tests marked `slow`
#   --unit       tests/unit, with no launcher
#   --mpi        tests/mpi under mpiexec on 2 and 4 ranks, and the backend's tests on 3
#   --mpi=N      tests/mpi on N ranks only
#   --backend    the backend's tests on 3 ranks only
#   --gpu        tests/gpu on 2 ranks: on a GPU if torch has one, or else on a simulated one
#   --cuda       gpu_tests.sh with torch's CUDA build, on a stand-in for CUDA; it needs no GPU
#   --jobs       tests/jobs, which start whole jobs
#   --upstream   torch's own test suites for backends and for RPC, and CPython's for executors
#   --cluster    tests/cluster, on a real SLURM and on two hosts; needs root (see CONTRIBUTING.md)
#
# With no stage, it runs --unit --mpi --gpu --jobs. Every stage runs even if an earlier one has failed.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

stages=()
while (($#)); do
    case $1 in
    --unit | --gpu | --cuda | --jobs | --upstream | --cluster) stages+=("${1#--}") ;;
    --quick) stages+=(quick-unit quick-mpi) ;;
    --mpi) stages+=(mpi=2 backend=3 mpi=4) ;;
    --backend) stages+=(backend=3) ;;
    --mpi=*)
        [[ ${1#*=} =~ ^[1-9][0-9]*$ && ${1#*=} -ge 2 ]] || fail "$1: give 2 ranks or more"
        stages+=("${1#--}")
        ;;
    -h | --help) sed -n '2,/^set /s/^# \{0,1\}//p' "${BASH_SOURCE[0]}" && exit ;;
    --) shift && break ;;
    *) fail "unknown option '$1'; try --help" ;;
    esac
    shift
done
((${#stages[@]})) || stages=(unit mpi=2 backend=3 mpi=4 gpu jobs)
pytest_options=("$@")

given_python=${PYTHON:-} given_mpiexec=${MPIEXEC:-}
# --cuda has an environment of its own.
[ "${stages[*]}" = cuda ] || set_up test pytest pytest_mpi hypothesis
cd "$ROOT"
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
# A killed Open MPI launcher leaves `ompi.PID` behind, which stops the next with that id.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# Where mpirpc is only on PYTHONPATH, pytest cannot find the plugin by its entry point.
pytest=("${PYTHON:-}" -m pytest -p mpirpc.testing -q)

# on_ranks N PYTEST_ARGUMENT...
on_ranks() {
    # With few ranks, tests that ask for more may skip. With four, none may.
    local strict=()
    (($1 < 4)) || strict=(--mpi-strict)
    "$MPIEXEC" -n "$1" "${pytest[@]}" --with-mpi --mpi-timeout 120 ${strict[@]+"${strict[@]}"} \
        "${@:2}" ${pytest_options[@]+"${pytest_options[@]}"} </dev/null
}

run_stage() {
    local -x PRTE_MCA_prte_tmpdir_base
    PRTE_MCA_prte_tmpdir_base=$(mktemp -d "$scratch/XXXXXX")
    case $1 in
    quick-unit) "${pytest[@]}" tests/unit -m "not slow" ${pytest_options[@]+"${pytest_options[@]}"} ;;
    quick-mpi) on_ranks 2 tests/mpi/{rpc,actors,autograd} -m "not slow" ;;
    mpi=*) on_ranks "${1#*=}" tests/mpi ;;
    backend=*) on_ranks "${1#*=}" tests/mpi/distributed ;;
    gpu)
        local pytest=("$PYTHON" -m pytest -p tests.support.gpus -p mpirpc.testing -q)
        on_ranks 2 tests/gpu
        ;;
    cuda)
        PYTHON=$given_python MPIEXEC=$given_mpiexec scripts/gpu_tests.sh --stand-in
        ;;
    upstream)
        local status=0
        "$MPIEXEC" -n 3 "$PYTHON" tests/upstream/c10d_tests.py </dev/null || status=$?
        "$MPIEXEC" -n 2 "$PYTHON" tests/upstream/executor_tests.py </dev/null || status=$?
        "$PYTHON" tests/upstream/rpc_tests.py </dev/null || status=$?
        return $status
        ;;
    *) "${pytest[@]}" "tests/$1" ${pytest_options[@]+"${pytest_options[@]}"} ;;
    esac
}

summary=() failures=0
for stage in "${stages[@]}"; do
    echo "== $stage"
    began=$SECONDS result=passed status=0
    run_stage "$stage" || status=$?
    # 5 means that nothing was selected, which is no failure when the user's options select.
    if ((status == 5 && ${#pytest_options[@]})); then
        result="no tests"
    elif ((status)); then
        result=FAILED failures=$((failures + 1))
    fi
    summary+=("$(printf '%-10s %-8s %4d s' "$stage" "$result" $((SECONDS - began)))")
done
printf '%s\n' "" "${summary[@]}"
((failures == 0))
