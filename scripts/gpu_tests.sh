#!/usr/bin/env bash
# Runs the GPU tests and benchmarks with all ranks on one GPU. It needs no network, and the limits
# of its stages add up to less than eight minutes.
#
#   gpu_tests.sh [STAGE...]    doctor, tests, others, upstream, example, bench; by default all
#   gpu_tests.sh --stand-in [STAGE...]
#                              with no GPU, on tests/support/cuda_stand_in; by default the first
#                              three stages and the example. Without PYTHON, it installs torch's
#                              CUDA build in .venv-mpich-cuda. It needs a C++ compiler.
#   gpu_tests.sh --fetch       where there is a network: put the wheels that it may need in .whl
#
# PYTHON (default: python3) must have a torch that sees a GPU, mpirpc's other requirements, pytest
# and hypothesis. Wheels in .whl are installed in a temporary folder for the run;
# they bring MPICH, mpi4py, pytest-mpi, expecttest and beautifulsoup4.
# --fetch takes those for Python 3.12 on x86-64, or for FETCH_PYTHON and FETCH_MACHINE.
set -euo pipefail
[ "${1:-}" != --stand-in ] || CUDA_TORCH=1 CONDA_PYTHON=
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
[ -n "${CUDA_TORCH:-}" ] || PYTHON=${PYTHON:-python3}
wheels=$ROOT/.whl
declare -A seconds=([doctor]=30 [tests]=120 [others]=40 [upstream]=130 [example]=30 [bench]=90)

fetch() {
    local platforms=() version
    for version in 2_28 2_17 2_5; do
        platforms+=(--platform "manylinux_${version}_${FETCH_MACHINE:-x86_64}")
    done
    rm -f "$wheels"/*.whl # two versions of one would stop the install
    "$PYTHON" -m pip download --quiet --no-deps --only-binary=:all: --dest "$wheels" \
        --python-version "${FETCH_PYTHON:-3.12}" "${platforms[@]}" \
        "mpich>=5.0" "mpi4py>=4.1" pytest-mpi expecttest beautifulsoup4 soupsieve
}

case ${1:-} in
--fetch) fetch && exit ;;
--stand-in)
    shift
    (($#)) || set -- doctor tests others example
    set_up gpu-test
    cd "$ROOT"
    PYTHON=$PYTHON exec "$PYTHON" -m tests.support.cuda_stand_in scripts/gpu_tests.sh "$@"
    ;;
-h | --help) sed -n '2,/^set /s/^# \{0,1\}//p' "${BASH_SOURCE[0]}" && exit ;;
esac
(($#)) || set -- doctor tests others upstream example bench
for stage; do
    [[ $stage =~ ^[a-z]+$ && -n ${seconds[$stage]:-} ]] || fail "unknown stage '$stage'; try --help"
done

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
if [ -z "${CUDA_STAND_IN:-}" ] && compgen -G "$wheels/*.whl" >/dev/null; then
    # Not --target, which leaves out the MPI library.
    "$PYTHON" -m pip install --quiet --no-index --no-deps --no-compile --ignore-installed \
        --no-warn-script-location --prefix "$scratch" "$wheels"/*.whl
    PYTHONPATH=$(find "$scratch" -name '*-packages' -print -quit)${PYTHONPATH:+:$PYTHONPATH}
    export PYTHONPATH
    if library=$(find "$scratch" -name 'libmpi.so.*' -print -quit) && [ -n "$library" ]; then
        export MPI4PY_LIBMPI=$library MPIEXEC=${library%/*}/../bin/mpiexec
    fi
fi
set_up test pytest pytest_mpi hypothesis expecttest bs4
cd "$ROOT"
first=${CUDA_VISIBLE_DEVICES:-0}
export CUDA_VISIBLE_DEVICES=${first%%,*} OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} PYTHONUNBUFFERED=1
# Streams share 8 queues by default, so one that a test stalls could hold up another.
export CUDA_DEVICE_MAX_CONNECTIONS=${CUDA_DEVICE_MAX_CONNECTIONS:-32}
# Other plugins that are installed would only slow each rank's start.
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
device=$("$PYTHON" -c 'import torch
print(torch.accelerator.current_accelerator(check_available=True) or "")')
[ -n "$device" ] ||
    fail "torch sees no GPU; scripts/mpirun_tests.sh --gpu runs the tests on a simulated one"

# The benchmark saves 1 GiB several times. A slow disk would use up its time limit.
fast_folder() {
    local free
    free=$(df --output=avail -B1G /dev/shm 2>/dev/null | tail -1)
    ((${free:-0} >= 8)) && [ -w /dev/shm ] && echo /dev/shm || echo "$scratch"
}

run_stage() {
    # The stand-in computes on the CPU, through Python, and other jobs may share that CPU.
    local slower=1 steps=30 sample=40
    [ -z "${CUDA_STAND_IN:-}" ] || slower=5 steps=2 sample=2
    local limited=(timeout --kill-after 3 $((slower * seconds[$1])))
    local files ranks=("${limited[@]}" "$MPIEXEC" -n 2 "$PYTHON")
    local options=(-p mpirpc.testing -p pytest_mpi -q --tb=short --with-mpi --mpi-timeout $((slower * 40)))
    case $1 in
    doctor) "${ranks[@]}" -m mpirpc doctor ;;
    tests) "${ranks[@]}" -m pytest -p tests.support.gpus "${options[@]}" tests/gpu ;;
    others) # only these files, since the rest take long to import and need more packages
        mapfile -t files < <(grep -rlE --include='test_*.py' 'cuda\.is_available|on_devices' tests/mpi)
        local chosen="a_gpu or gpus or cuda or nccl"
        [ -z "${CUDA_STAND_IN:-}" ] || chosen="($chosen) and not sparse" # it has no sparse kernels
        "${ranks[@]}" -m pytest "${options[@]}" "${files[@]}" -k "$chosen"
        ;;
    upstream)
        "${limited[@]}" "$PYTHON" tests/upstream/rpc_tests.py --timeout 30 \
            --list tests/upstream/one_gpu.txt
        ;;
    example) "${ranks[@]}" examples/transformer.py --device "$device" --steps $steps --sample $sample ;;
    bench) (cd "$(fast_folder)" && "${ranks[@]}" "$ROOT/benchmarks/gpu.py") ;;
    esac </dev/null
}

summary=() failures=0
for stage; do
    echo "== $stage"
    began=$SECONDS result=passed
    run_stage "$stage" || result=FAILED failures=$((failures + 1))
    summary+=("$(printf '%-10s %-8s %4d s' "$stage" "$result" $((SECONDS - began)))")
done
printf '%s\n' "" "${summary[@]}" "$SECONDS s in all"
((failures == 0))
