"""Explaining a regression: its symptoms in counters and profiles, and the hunks that caused it."""
