"""This machine: its processes, signals, files, terminal and GPUs."""
