#!/bin/sh
# Runs any vea sweep as a Slurm job array, one shard a task:
#
#     sbatch experiments/sweep.sbatch experiments/sweep_scales.lua --input recording.safetensors
#     ./vea merge results/sweep_scales.*.jsonl -o scales.csv
#
# Flags before this file's name override those below, such as --array=0-15 or --gpus=1. Submit the same array
# again to go on after a time limit. VEA names the program, and RESULTS the folder for the parts.
#
#SBATCH --job-name=vea-sweep
#SBATCH --array=0-3
#SBATCH --cpus-per-task=2
#SBATCH --time=01:00:00
#SBATCH --output=vea-sweep.%A.%a.log
#SBATCH --requeue
set -eu

script=${1:?usage: sbatch sweep.sbatch SCRIPT [ARGS]}
results=${RESULTS:-results}
mkdir -p "$results"

# Build before you submit: compute nodes often lack the compilers.
export VEA_NO_BUILD=1
export OMP_NUM_THREADS="${SLURM_CPUS_PER_TASK:-1}"

# The sweep reads its shard from the array's variables.
exec "${VEA:-$(command -v ./vea || echo vea)}" "$@" \
    --results "$results/$(basename "$script" .lua).${SLURM_ARRAY_TASK_ID:?needs a job array}.jsonl"
