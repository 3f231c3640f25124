"""The score, as Markdown tables: one row for each case, and the totals."""

import collections

from scoring.cases import SETS
from scoring.diffs import is_guilty

LARGE = 0.15
"""Only above this change in the plain loop is a reported change held against it."""
TOTALS = [
    "caught",
    "named",
    "innocent confirmed",
    "harmless failed",
    "harmless inconclusive",
    "within a quarter",
    "optional caught",
    "broken",
]


def render(latest, *, brief=False):
    """Return the score of what `runs.read` gives. A brief one lists only what went wrong."""
    cases = {test: case for ran in latest.values() for test, (case, _) in ran.items()}
    truths = {test: rounds for test, (_, rounds) in latest.get("plain", {}).items()}
    gated = {mode: ran for mode, ran in latest.items() if mode != "plain"}
    sections, totals = collections.defaultdict(list), []
    for case in sorted(cases.values(), key=lambda c: (c.set, c.harmless, c.optional, c.id)):
        row = [case.name, *([_truth_cell(truths, case)] if truths else [])]
        for ran in gated.values():
            row.append(_gate_cell(*ran[case.id], truths.get(case.id)) if case.id in ran else "")
        sections[_section(case)].append(row)
    for part in SETS:
        for mode, ran in gated.items():
            if chosen := [pair for pair in ran.values() if pair[0].set == part]:
                totals.append([part, mode, *_totals(chosen, truths)])
    summary = _table(["cases", "mode", *TOTALS], totals)
    if brief:
        return "\n".join([summary, "", *_mistakes(gated)])
    tables = {title: _table(["case", *latest], rows) for title, rows in sections.items()}
    tables |= {"Totals": summary} if totals else {}
    return "\n\n".join(f"## {title}\n\n{table}" for title, table in tables.items())


def _mistakes(gated):
    found = collections.defaultdict(list)
    for case, result in (pair for ran in gated.values() for pair in ran.values()):
        if result is None:
            found["Broken"].append(case.name)
        elif case.harmless and (result["failed"] or result["verdict"] == "inconclusive"):
            found[f"Harmless, and {'failed' if result['failed'] else 'inconclusive'}"].append(
                case.name
            )
        elif not (case.harmless or case.optional or _caught(result)):
            found["Missed"].append(case.name)
        elif result["search"] and not _named(case, result):
            found["Caught, and not named"].append(case.name)
    return [f"- {kind}: `{'`, `'.join(sorted(names))}`." for kind, names in sorted(found.items())]


def _section(case):
    kind = "harmless changes" if case.harmless else "regressions"
    return f"{case.set}: {'optional ' * case.optional}{kind}".capitalize()


def _table(header, rows):
    columns = [
        (name, "---", *cells) for name, *cells in zip(header, *rows, strict=True) if any(cells)
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))


def _truth_cell(truths, case):
    if not (rounds := truths.get(case.id)):
        return "broken" if case.id in truths else ""
    sides = _median_round(rounds)
    good, bad = sides["good"], sides["bad"]
    changes = ", ".join(f"{change:+.0%}" for change in map(_change, rounds))
    steps = " → ".join(f"{1000 * side['mean_step_time']:.1f}" for side in (good, bad))
    return (
        f"{_change(sides):+.0%} ({steps} ms; rounds {changes}); "
        f"set-up {bad['setup_time'] - good['setup_time']:+.1f} s; "
        f"warm-up {bad['warmup_time'] - good['warmup_time']:+.1f} s; "
        f"{(bad['memory'] - good['memory']) / 2**20:+.0f} MiB"
    )


def _gate_cell(case, result, truth):
    if result is None:
        return "broken"
    parts = [result["verdict"]]
    metrics = result["metrics"].items()
    if regressed := [name for name, m in metrics if m["gated"] and m["verdict"] == "regressed"]:
        parts[0] += f" ({', '.join(regressed)})"
    if result["failed"] != (result["verdict"] == "regressed"):
        parts.append("failed" if result["failed"] else "passed")
    if _caught(result) and result["search"] and not case.harmless:
        parts.append("named" if _named(case, result) else "not named")
    if search := result["search"]:
        parts.append("{end} in {runs} runs, {seconds:.0f} s, {hunks} hunks".format(**search))
    if _blames_an_innocent(case, result):
        parts.append("INNOCENT CONFIRMED")
    if (change := _reported_change(result)) is not None:
        remarks = {None: "", True: ", within a quarter", False: ", off"}
        parts.append(f"{change:+.0%}{remarks[_agrees(case, result, truth)]}")
    return "; ".join(parts)


def _caught(result):
    return bool(result) and result["failed"] and result["verdict"] == "regressed"


def _named(case, result):
    return any(one["confirmed"] and is_guilty(one, case) for one in result["culprits"][:1])


def _blames_an_innocent(case, result):
    return any(one["confirmed"] and not is_guilty(one, case) for one in result["culprits"])


def _change(sides):
    return sides["bad"]["mean_step_time"] / sides["good"]["mean_step_time"] - 1


def _median_round(rounds):
    return sorted(rounds, key=_change)[len(rounds) // 2]


def _timed_metric(result):
    return result["metrics"].get("mean_step_time") or result["metrics"].get("step_time")


def _reported_change(result):
    return (_timed_metric(result) or {}).get("change")


def _agrees(case, result, truth):
    """None where the question does not arise. A timed case that reports no change disagrees."""
    if case.harmless or not (result and truth and _timed_metric(result)):
        return None
    if (true := _change(_median_round(truth))) <= LARGE:
        return None
    change = _reported_change(result)
    return change is not None and abs(change - true) <= true / 4


def _totals(ran, truths):
    due = [(case, result) for case, result in ran if not (case.harmless or case.optional)]
    agreements = [_agrees(case, result, truths.get(case.id)) for case, result in due]
    columns = [
        [_caught(result) for _, result in due],
        [_named(case, result) for case, result in due if _caught(result) and result["search"]],
        [_blames_an_innocent(*pair) for pair in ran if _caught(pair[1]) and pair[1]["search"]],
        [not result or result["failed"] for case, result in ran if case.harmless],
        [(result or {}).get("verdict") == "inconclusive" for case, result in ran if case.harmless],
        [agrees for agrees in agreements if agrees is not None],
        [_caught(result) for case, result in ran if case.optional],
        [result is None for _, result in ran],
    ]
    return [f"{sum(column)} of {len(column)}" if column else "" for column in columns]
