"""The search for culprits, on made-up diffs whose costs are known."""

import random

import pytest

from pytest_recbench.diagnosis.culprits import OutOfBudgetError, Search
from pytest_recbench.diagnosis.hunks import Suspects, read_hunks
from pytest_recbench.git import FileChange
from pytest_recbench.records.counts import Line
from pytest_recbench.records.results import MetricResult

BASELINE = 100


def diff(count, path="train.py", **special):
    """Hunk n is at line 2n + 1, unless special ones, given as `h3=[...]`, shift it."""
    lines = []
    for n in range(count):
        lines += [*special.get(f"h{n}", [f"-x{n} = 1", f"+x{n} = 2"]), " pass"]
    return read_hunks([FileChange(path, path, lines)])


def counted(was, now):
    verdict = "regressed" if now > 1.01 * was else "unchanged"
    return MetricResult(
        value=now, baseline=was, unit="calls", verdict=verdict, gated=True, tolerance=0.01
    )


class Counting:
    """`costs` are by hunk. `needs` are pairs, whose first breaks if the second alone is undone."""

    precisions = range(1, 2)

    def __init__(self, costs, needs=(), outside=0, budget=10_000, metric="collective_calls"):
        self.costs, self.needs, self.outside, self.budget = costs, needs, outside, budget
        self.metric, self.runs = metric, set()
        self.regression = {metric: counted(BASELINE, self.value(frozenset()))}

    def value(self, undone):
        if any(needed in undone and user not in undone for user, needed in self.needs):
            return None
        return BASELINE + self.outside + sum(n for h, n in self.costs.items() if h not in undone)

    def run(self, undone):
        if undone not in self.runs and len(self.runs) >= self.budget:
            raise OutOfBudgetError
        self.runs.add(undone)
        return self.value(undone)

    def effect(self, part, undone, precision):
        if (without := self.run(undone | part)) is None:
            return None
        having = self.run(undone) if undone or precision else self.value(undone)
        return having and {self.metric: counted(without, having)}


def search(hunks, gauge, lead=None, guide=None):
    leads = [Line(file="train.py", number=lead.line)] if lead else []
    found = Search(Suspects(hunks, leads, {"train.py"}), gauge, guide)
    return found.run(), {cause.hunks: round(cause.share, 2) for cause in found.causes}


@pytest.mark.parametrize("guilty", range(30))
def test_among_30_hunks_it_takes_at_most_8_runs_even_with_a_false_lead(guilty):
    hunks = diff(30)
    gauge = Counting({hunks[guilty]: 10})
    everything = [*hunks, *diff(500, "README.md")]
    assert search(everything, gauge, hunks[7]) == ("explained", {frozenset([hunks[guilty]]): 1})
    assert len(gauge.runs) <= 8


def test_a_true_lead_takes_one_run_and_its_control():
    hunks = diff(2000)
    gauge = Counting({hunks[1234]: 10})
    assert search(hunks, gauge, hunks[1234])[0] == "explained"
    assert gauge.runs == {frozenset([hunks[1234]]), frozenset()}


@pytest.mark.parametrize("seed", range(40))
def test_hunks_that_need_each_other_never_get_an_innocent_confirmed(seed):
    chance, hunks = random.Random(seed), diff(24)
    first, second, *others = chance.sample(hunks, 10)
    needs = [*zip(others[::2], others[1::2], strict=True), (others[1], others[0])]
    end, causes = search(hunks, Counting({first: 30, second: 10}, needs))
    assert (end, causes) == ("explained", {frozenset([first]): 0.75, frozenset([second]): 0.25})


def test_hunks_that_cannot_run_apart_are_one_cause():
    hunks = diff(12)
    one, other = hunks[2], hunks[9]
    gauge = Counting({one: 10}, [(one, other), (other, one)])
    assert search(hunks, gauge)[1] == {frozenset([one, other]): 1}


def test_an_import_and_its_use_stay_together_until_the_end():
    hunks = diff(16, h0=["+import inspect"], h15=["+inspect.stack()"])
    gauge = Counting({hunks[15]: 10}, [(hunks[15], hunks[0])])
    assert search(hunks, gauge)[1] == {frozenset([hunks[15]]): 1}
    assert sum(gauge.value(undone) is None for undone in gauge.runs) <= 1


def test_a_line_that_was_moved_is_not_blamed_for_its_work():
    hunks = diff(8, h0=["+dist.all_reduce(loss)"], h5=["-dist.all_reduce(loss)"])
    gauge = Counting({hunks[0]: 10, hunks[5]: -10, hunks[6]: 10})
    assert search(hunks, gauge, hunks[0])[1] == {frozenset([hunks[6]]): 1}


def test_a_cause_outside_the_diff_is_no_hunks():
    assert search(diff(9), Counting({}, outside=10)) == ("no further cause", {})


@pytest.mark.parametrize("metric", ["step_time", "peak_memory"])
def test_measured_runs_that_miss_the_cost_neither_clear_the_diff_nor_leave_a_suspect(metric):
    hunks = diff(9)
    found = Search(Suspects(hunks, [], {"train.py"}), Counting({}, outside=10, metric=metric))
    assert (found.run(), found.causes, found.open) == ("unsure", [], set())


def test_files_that_were_not_read_are_cleared_in_one_run():
    gauge = Counting({}, outside=10)
    assert search(diff(500, "README.md"), gauge) == ("no further cause", {})
    assert len(gauge.runs) == 1


@pytest.mark.parametrize(("count", "cost"), [(40, 0.1), (5, 0.3), (4, 0.5)])
def test_a_cost_that_is_spread_over_hunks_blames_none_and_does_not_clear_the_diff(count, cost):
    hunks = diff(count)
    assert search(hunks, Counting(dict.fromkeys(hunks, cost))) == ("spread", {})


def test_a_harmless_hunk_that_the_guide_follows_is_not_confirmed():
    hunks = diff(12)
    guide = Counting({hunks[3]: 50}, metric="ops")
    assert search(hunks, Counting({hunks[8]: 10}), guide=guide)[1] == {frozenset([hunks[8]]): 1}


@pytest.mark.parametrize("budget", range(4))
def test_when_the_budget_ends_no_group_is_confirmed_for_holding_the_cause(budget):
    hunks = diff(64)
    assert search(hunks, Counting({hunks[1]: 10}, budget=budget)) == ("out of budget", {})
    guide = Counting({hunks[1]: 10}, budget=budget, metric="ops")
    assert search(hunks, Counting({hunks[1]: 10}, budget=2), guide=guide)[1] == {}
