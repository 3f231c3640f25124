"""Trials, which decide what steps of a benchmark run when, and against which reference."""
