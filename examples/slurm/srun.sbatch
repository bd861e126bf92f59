#!/bin/bash
#SBATCH --job-name=transformer
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=2
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Trains the main example under srun. Two minutes before its time is up, the job saves a
# checkpoint and goes back in the queue. Submit it from the checkout; arguments go to the example:
#
#   PYTHON=/path/to/python sbatch examples/slurm/srun.sbatch --steps 100000
#
# Open MPI needs --mpi=pmix, the default here. For MPICH, set SRUN_MPI=pmi2.
set -u
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$SLURM_CPUS_PER_TASK}

# -K ends the step when one task fails.
srun --mpi="${SRUN_MPI:-pmix}" -K --cpus-per-task="$SLURM_CPUS_PER_TASK" \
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
