"""The driver and the workers of a job on Ray Train."""
