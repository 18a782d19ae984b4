#!/bin/bash
# A heterogeneous job: the trainer on a GPU machine, and a node on each of several CPU machines.
# Options before a colon are for the first, and those after it for the others:
#
#     sbatch examples/slurm_gpu.sbatch    # the demo
#     sbatch --partition=gpu : --partition=cpu --nodes=8 examples/slurm_gpu.sbatch train.py
#
# It has no --no-kill, which cannot save a heterogeneous job: Slurm counts a failed machine against
# every component, and ends one that has a single machine. Without it, the whole job is requeued.
#
#SBATCH --job-name=lossfleet
#SBATCH --time=00:30:00
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --gres=gpu:1
#SBATCH hetjob
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8

# Slurm runs a copy of this file, so the path starts at the folder that it was submitted from.
(($#)) || set -- examples/forecast.py --device cuda
exec bash examples/slurm.sbatch "$@"
