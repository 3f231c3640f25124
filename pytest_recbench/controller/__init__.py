"""The controller runs in the user's pytest. It starts ranks, decides step counts, and reports."""
