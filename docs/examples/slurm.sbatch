#!/bin/bash
# Usage: sbatch slurm.sbatch --target /mnt/lustre/scratch --workload llama3-8b
#SBATCH --job-name=ckptbench
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --exclusive
#SBATCH --time=00:30:00

# Some releases of Slurm do not pass the cores on to srun by themselves.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    ckptbench run -o "ckptbench-$SLURM_JOB_ID.json" "$@"
