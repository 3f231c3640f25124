"""Keeping scripts and checked-out revisions away from the user's files. The kernel enforces it."""
