"""In Python 3.12.3, as Ubuntu 24.04 has it, pathlib imports a module whenever it makes a path."""

CONFTEST = """
import builtins, pathlib

plain = pathlib.Path.resolve

def resolve(*args, **kwargs):
    builtins.__import__("tabnanny", vars(pathlib))
    return plain(*args, **kwargs)

pathlib.Path.resolve = resolve
"""
BENCHMARK = """
import pytest_recbench

def test_loop(recbench):
    def train():
        import json
        while True:
            pytest_recbench.tick()
    recbench.loop(train)
"""


def test_ranks_run_where_pathlib_imports_as_it_works(project):
    project.write("conftest.py", CONFTEST)
    project.write("test_it.py", BENCHMARK)
    run = project.run("--recbench-cpus=1", "--recbench-gate=counters")
    assert run.outcomes == {"test_loop": "passed"}
