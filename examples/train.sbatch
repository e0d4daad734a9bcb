#!/bin/bash
# sbatch examples/train.sbatch --config world/full --config hsdp --data.path CACHE
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# SIGTERM goes to the ranks this many seconds before the limit. Allow for an update, a validation and a save.
#SBATCH --signal=TERM@600

# --wait ends the other ranks once one has gone. Your flags may name another folder.
srun --wait=120 litloom fit \
    --trainer.default_root_dir "runs/$SLURM_JOB_ID" \
    --ckpt_path last \
    "$@" \
    --trainer.num_nodes "$SLURM_JOB_NUM_NODES" \
    --trainer.devices "$SLURM_NTASKS_PER_NODE"
status=$?

# 143 means stopped and saved. A requeued job keeps its id, and so its folder. `scancel` ends this script too.
if [ "$status" -eq 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
