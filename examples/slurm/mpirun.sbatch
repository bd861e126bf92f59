#!/bin/bash
#SBATCH --job-name=transformer
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=2
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Trains the main example under mpirun. Two minutes before its time is up, the job saves a
# checkpoint and goes back in the queue. Submit it from the checkout; arguments go to the example:
#
#   PYTHON=/path/to/python sbatch examples/slurm/mpirun.sbatch --steps 100000
#
# MPIEXEC names the launcher of that interpreter's MPI, if it is not the first on PATH. Of Intel
# MPI, name `mpiexec`: its `mpirun` is a shell script that dies of SIGUSR1.
set -u
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$SLURM_CPUS_PER_TASK}

# Unbound, or a rank and all its threads may be pinned to one core. Intel MPI ignores the option.
export I_MPI_PIN=${I_MPI_PIN:-0}
"${MPIEXEC:-mpiexec}" -n "$SLURM_NTASKS" --bind-to none \
    "${PYTHON:-python}" examples/transformer.py --checkpoint "${CHECKPOINTS:-checkpoints/$SLURM_JOB_ID}" "$@" &
launcher=$!

# `B:` sends the signal to this script alone, and the launcher passes it on to the ranks.
out_of_time=false
trap 'out_of_time=true; kill -USR1 $launcher' USR1
# Preempted or cancelled. SIGTERM too may reach only this script, and a launcher that is sent it
# kills its ranks. So have them save, stay meanwhile, and leave the rest to SLURM.
trap 'kill -USR1 $launcher' TERM

# A signal interrupts `wait`, so wait until the launcher is really gone.
while kill -0 $launcher 2>/dev/null; do wait $launcher; done
wait $launcher || exit

if $out_of_time; then
    scontrol requeue "$SLURM_JOB_ID"
fi
