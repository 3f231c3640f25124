"""Measuring the loop of a command, in whichever of its processes train.

One rank runs the test, and supervises the command (`supervisor`, `processes`). Each Python process
that the command starts loads `startup/sitecustomize.py`, which waits for torch to be imported
(`attaching`), and then for a step (`training`). Those that take steps connect to the supervisor,
which passes the controller's commands on to them.
"""
