"""The output folder, which holds `MODE/TIME/` for each run of some cases in a mode."""

import dataclasses
import json
from datetime import datetime, timezone

from scoring import gate, plain
from scoring.cases import Case

MODES = ["plain", *gate.OPTIONS]


def run(mode, cases, output, seconds, rounds):
    folder = output / mode / datetime.now(timezone.utc).strftime("%Y%m%dT%H%M%S.%f")
    folder.mkdir(parents=True)
    if mode == "plain":
        plain.run(cases, folder, seconds, rounds)
    else:
        gate.run(mode, cases, folder)
    # It is written last, so that an interrupted run does not replace an earlier result.
    (folder / "cases.json").write_text(json.dumps([dataclasses.asdict(case) for case in cases]))


def read(output):
    """By mode and id, each case as it was when it last ran there, and its outcome."""
    latest = {}
    for mode in MODES:
        for listing in sorted(output.glob(f"{mode}/*/cases.json")):
            cases = [Case(**fields) for fields in json.loads(listing.read_text())]
            folder = listing.parent
            found = plain.read(cases, folder) if mode == "plain" else gate.read(mode, cases, folder)
            latest.setdefault(mode, {}).update({case.id: (case, found[case.id]) for case in cases})
    return latest


def step_times(latest):
    """Yield a line of JSON for each case that was interleaved, for tests/gate/test_replay.py."""
    for mode in gate.OPTIONS:
        for case, result in latest.get(mode, {}).values():
            if result and result["timing"] and result["timing"]["runs"]:
                stalls = result["metrics"]["mean_step_time"]["stalls"]
                row = {
                    "case": f"{mode}-{case.name}",
                    "harmless": case.harmless,
                    "failed_on_time": "mean_step_time" in result["failing"],
                    "has_stalls": bool(stalls and stalls["seconds"]),
                    "runs": result["timing"]["runs"],
                }
                yield json.dumps(row, separators=(",", ":")) + "\n"
