"""Simulating many GPUs on one CPU. The entry points are `SimulatedTrial` and `SimulatedWorld`."""
