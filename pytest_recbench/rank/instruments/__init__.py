"""Instruments that take readings on a rank: the timer, meters, counters, profiler and recorder."""
