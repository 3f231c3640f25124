"""Runs the `recbench` command as `python -m pytest_recbench`, the form that torchrun takes."""

import sys

from pytest_recbench.cli.main import main

sys.exit(main())
