"""Profiles, profiler traces and recorded communication, taken once a launch's timing is done."""

import base64
import gzip
import json
from collections.abc import Iterator
from pathlib import Path

from pytest_recbench.controller.trials.launch import Launch
from pytest_recbench.controller.trials.trial import TrialOptions
from pytest_recbench.diagnosis.profiles import join_ranks, memory_in_use
from pytest_recbench.diagnosis.traces import MERGED, as_part_of_merged, folded_stacks, read_events
from pytest_recbench.errors import RecbenchError
from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.protocol.measuring import (
    BLOCK_STEPS,
    FindSlowLine,
    Profiled,
    Record,
    Recorded,
    SlowLine,
    TakeProfile,
    TakeTrace,
    TraceTaken,
    round_up,
)
from pytest_recbench.records.files import file_stem, replacing, write_file, write_text
from pytest_recbench.records.traces import assemble
from pytest_recbench.units import name_ranks

_BLOCKS = 5
_PROFILE_TIME = 2.0
_SLOWED_BY_PROFILING = 10


def take_requested_captures(launch: Launch, options: TrialOptions, *, timed: bool) -> None:
    """Confirm any straggler, and take the profiles and traces that the options ask for."""
    if timed:
        launch.confirm_straggler()
    if options.trace_folder:
        record_trace(options.trace_folder, launch)
    if timed and options.wants_profile:
        take_profile(launch)
    if options.profile_folder:
        save_traces(options.profile_folder, launch)


def _block(launch: Launch) -> int:
    """Return the steps in a profiled block: the usual number, or one cycle if steps are slow."""
    cycle = launch.ready.cycle
    block = round_up(BLOCK_STEPS, cycle)
    return block if block * launch.step_time < _PROFILE_TIME else cycle


def _has_steps_for(launch: Launch, steps: int, otherwise: str) -> bool:
    """Tell whether the user's loop has this many steps left. If not, note what is left out."""
    if launch.steps_left < steps:
        launch.ready.notes.append(f"{otherwise}: the loop is too short")
    return launch.steps_left >= steps


def take_profile(launch: Launch) -> None:
    """Profile a few blocks into `launch.data.profile`, or note why that is not possible."""
    block = _block(launch)
    if not _has_steps_for(launch, block, "not profiled"):
        return
    affordable = min(_PROFILE_TIME / launch.step_time, launch.steps_left / 2)
    steps = block * max(1, min(_BLOCKS, int(affordable / block)))
    extra_time = _SLOWED_BY_PROFILING * steps * launch.step_time
    replies = launch.side.ask(TakeProfile(steps=steps), Profiled, extra_time)
    launch.steps_done += steps
    summaries = [reply.summary for reply in replies if reply.summary]
    if len(summaries) < len(replies):
        launch.ready.notes.append("not profiled: the test runs a profiler of its own")
        return
    profile = launch.data.profile = join_ranks(summaries, block)
    for name in dict.fromkeys(name for reply in replies for name in reply.state):
        ranks: dict[str, list[int]] = {}
        for rank, reply in enumerate(replies):
            if name in reply.state:
                ranks.setdefault(reply.state[name], []).append(rank)
        each = [f"{value} on {name_ranks(on)}" for value, on in ranks.items()]
        profile.state[name] = "; ".join(each) if len(ranks) > 1 else next(iter(ranks))


def save_traces(parent: Path, launch: Launch) -> None:
    """Save each rank's profiler trace, and a merged one, in the test's folder under `parent`."""
    steps, folder = _block(launch), parent / file_stem(launch.side.test.id)
    # A loop takes a further cycle between a profile and a trace.
    if not _has_steps_for(launch, steps + launch.ready.cycle, "--recbench-profile wrote nothing"):
        return
    extra_time = _SLOWED_BY_PROFILING * steps * launch.step_time
    replies = launch.side.ask(TakeTrace(steps=steps), TraceTaken, extra_time)
    if not all(reply.packed for reply in replies):
        raise RecbenchError("--recbench-profile: the test runs a profiler of its own")
    for stale in folder.glob("rank[0-9]*"):  # from a run with more ranks
        stale.unlink()
    with replacing(folder / "merged.trace.json.gz") as file, gzip.open(file, "wt", 3) as merged:
        merged.write(f'{{"{MERGED}": true, "displayTimeUnit": "ms", "traceEvents": [\n')
        for index, event in enumerate(_save_each(folder, replies)):
            merged.write((",\n" if index else "") + json.dumps(event))
        merged.write("]}\n")


def _save_each(folder: Path, replies: list[TraceTaken]) -> Iterator[object]:
    """Save each rank's files, one at a time as traces are large, and yield the merged events."""
    origin = None
    for rank, reply in enumerate(replies):
        document = json.loads(gzip.decompress(base64.b64decode(reply.packed)))
        document.setdefault("distributedInfo", {"rank": rank, "world_size": len(replies)})
        with replacing(folder / f"rank{rank}.trace.json.gz") as file:
            file.write(gzip.compress(json.dumps(document).encode(), 3))
        events = read_events(document)
        write_text(folder / f"rank{rank}.folded", folded_stacks(events))
        memory = [f"{time:.6f},{used}\n" for time, used in memory_in_use(events, reply.resident)]
        write_text(folder / f"rank{rank}.memory.csv", "".join(["seconds,bytes\n", *memory]))
        origin = document.get("baseTimeNanoseconds", 0) if origin is None else origin
        yield from as_part_of_merged(document, rank, origin)


def record_trace(folder: Path, launch: Launch) -> None:
    """Record the step's communication, and write it to `folder` for replay."""
    steps, test_id = launch.ready.counting_cycle, launch.side.test.id
    if not _has_steps_for(launch, steps, "--recbench-record wrote nothing"):
        return
    replies = launch.side.ask(Record(steps=steps), Recorded, 2 * steps * launch.step_time)
    launch.steps_done += steps
    if problem := next(filter(None, (reply.problem for reply in replies)), None):
        raise RecbenchError(f"--recbench-record: {problem}")
    trace = assemble([reply.part for reply in replies], steps, test_id)
    if any(trace.ranks):
        write_file(folder / f"{file_stem(test_id)}.json", trace, compact=True)
    else:
        launch.ready.notes.append("no trace was written: the step does not communicate")


def locate_stall(launch: Launch, sample: LaunchData) -> SlowLine | None:
    """Run enough steps for the sample's stall to recur, and return the line that causes it."""
    if not sample.has_stalls:
        return None
    seconds, period = sample.stall()
    steps = round_up(
        min(period or sample.timed_steps / 2, launch.steps_left * 2 / 3), launch.ready.cycle
    )
    extra_time = _SLOWED_BY_PROFILING * steps * launch.step_time
    ranks = launch.side.ask(FindSlowLine(steps=steps), SlowLine, extra_time)
    launch.steps_done += steps
    longest = max(rank.seconds for rank in ranks)
    # Ranks that wait for the stalled one are slow too, but their wait begins after its stall.
    first = min(
        (rank for rank in ranks if rank.seconds >= longest / 2), key=lambda rank: rank.start
    )
    return first if first.line and first.seconds > seconds / 3 else None
