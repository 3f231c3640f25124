"""What the self-test's benchmarks plant, and so what its checks expect."""

ALLOCATION = 256 * 2**20
LAUNCHES = 3
HOST_READS = 2
SHORT, LONG, SLOWED = 1, 2, 3
"""The lengths of the planted step's two kernels, and of the second once it has been slowed."""
REFERENCE_VARIABLE = "RECBENCH_SELFTEST_CONTROL"
"""Set on the side of a pair that runs without the planted slowdown."""
