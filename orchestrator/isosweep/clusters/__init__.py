"""Runs agents on a Ray or Slurm cluster, which places them and starts them again when they are lost."""
