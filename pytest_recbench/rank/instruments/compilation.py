"""Reading what torch.compile has done on this rank.

The figures cover the whole process. That suffices, as a rank that has compiled is never reused.
"""

import re

from pytest_recbench._compat import torch_runtime
from pytest_recbench.rank.instruments.call_sites import Places, SiteTally
from pytest_recbench.records.counts import RankCount


def has_compiled() -> bool:
    return torch_runtime.graphs_compiled() > 0


def compile_time() -> float:
    return torch_runtime.seconds_compiling()


def recompiles(places: Places) -> RankCount:
    """Count recompilations, by the guard that failed and its call site."""
    found, sites = torch_runtime.recompilations(), SiteTally()
    for reason, file, first_line in found:
        # A reason reads "0/1: the guard  # a comment", and may go on with a stack.
        guard = re.sub(r"^\S*: ", "", reason).partition("\n")[0].partition("  #")[0].strip()
        stack = [(name, int(line)) for name, line in re.findall(r'File "(.+)", line (\d+)', reason)]
        frames = [(file, first_line), *stack]
        users = [frame for frame in frames if places.is_users(frame[0])]
        if users:
            sites.add(users[-1], guard, 1)
        else:
            sites.add(None, guard, 1, frames[-1])
    return RankCount(passes=[{"": len(found)}], sites=sites.sites(places, 1))
