"""The known quantities that the self-test's benchmarks use and its checks expect."""

ALLOCATION = 256 * 2**20
LAUNCHES = 3
HOST_READS = 2
SHORT, LONG, SLOWED = 1, 2, 3
"""The lengths of the planted step's two kernels, and of the second once it has been slowed."""
REFERENCE_VARIABLE = "RECBENCH_SELFTEST_CONTROL"
"""The environment variable that marks the reference, which runs without the planted slowdown."""
