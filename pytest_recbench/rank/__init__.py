"""The code of a rank: one process per device, whose pytest runs the tests for the controller."""
