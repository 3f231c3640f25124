"""The history of runs: storing it, and finding steps and drift in it."""
