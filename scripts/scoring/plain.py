"""The mode that gives the truth: each case in a plain loop, without the plugin.

A case has its interpreters to itself, as a job has. In shared ones, the heap that earlier cases
leave behind changes what an allocation costs. Both sides are started before either runs, so their
loops are seconds apart, and the machine has little time to drift. One launch of a loop can be a
third faster than the next, so this is repeated in several rounds, with the sides first in turn.
"""

import contextlib
import json
import multiprocessing.connection
import os
import signal
import subprocess

from scoring.project import PYTEST, RANKS, WITHOUT_PLUGIN, corpus_copy, environment, switch

SIDES = ("good", "bad")
PATIENCE = 300
"""The seconds that a rank may take beyond its loop."""


class RankFailedError(Exception):
    pass


def run(cases, folder, seconds, rounds):
    """Leaves each round's figures, and each rank's terminal output, in the folder."""
    orders = [SIDES[::-1] if number % 2 else SIDES for number in range(rounds)]
    figures = {}
    for case in cases:
        with contextlib.suppress(RankFailedError):
            figures[case.id] = [_round(case, order, folder, seconds) for order in orders]
    (folder / "plain.json").write_text(json.dumps(figures, indent=1))


def read(cases, folder):
    """Each case's rounds, with their figures by side. A case that broke in any has None."""
    figures = json.loads((folder / "plain.json").read_text())
    return {case.id: figures.get(case.id) or None for case in cases}


def _round(case, order, folder, seconds):
    with contextlib.ExitStack() as stack:
        sides = {name: stack.enter_context(_side(name, case, folder, seconds)) for name in order}
        for pipes in sides.values():
            _answers(pipes, PATIENCE)
        return {name: _measure(pipes, seconds) for name, pipes in sides.items()}


def _measure(pipes, seconds):
    for pipe in pipes:
        pipe.send("start")
    ranks = _answers(pipes, seconds + PATIENCE)
    return {name: max(rank[name] for rank in ranks) for name in ranks[0]}


def _answers(pipes, timeout):
    answers, waiting = [], set(pipes)
    while waiting:
        ready = multiprocessing.connection.wait(waiting, timeout)
        try:
            answers += [pipe.recv() for pipe in ready]
        except (EOFError, OSError):
            raise RankFailedError from None
        if not ready or None in answers:
            raise RankFailedError
        waiting.difference_update(ready)
    return answers


@contextlib.contextmanager
def _side(name, case, folder, seconds):
    """Starts the ranks, and yields a pipe to each."""
    with corpus_copy() as project, contextlib.ExitStack() as stack:
        switch(project, name == "bad")
        options = [f"--plain-seconds={seconds}", case.id]
        yield [
            stack.enter_context(_rank(rank, project, folder / f"{name}-rank{rank}.txt", options))
            for rank in range(RANKS)
        ]


@contextlib.contextmanager
def _rank(rank, project, log, options):
    ours, theirs = multiprocessing.Pipe()
    variables = {
        **dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(RANKS)),
        # This is torchrun's default, and the plugin's.
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONUNBUFFERED": "1",
    }
    own = [f"--plain-pipe={theirs.fileno()}", f"--basetemp={project.parent / f'rank{rank}'}"]
    with theirs, log.open("a") as output:
        process = subprocess.Popen(
            [*PYTEST, *WITHOUT_PLUGIN, "-p", "scoring.stand_in", *own, *options],
            cwd=project,
            env=environment(**variables),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            pass_fds=[theirs.fileno()],
            # torchrun does the same, and it matters: Linux shares a core between sessions first.
            start_new_session=True,
        )
    try:
        yield ours
    finally:
        # The group includes the rank's loader workers.
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        ours.close()
