import sys
from pathlib import Path

from support.project import TIMEOUT


def test_a_short_run_of_the_fault_script(project):
    script = Path(__file__).parents[3] / "scripts/faults.py"
    options = ["--faults=4", "--seed=1", "--report-within=inf"]
    result = project.pytester.run(sys.executable, script, *options, timeout=TIMEOUT)
    assert result.ret == 0
    result.stdout.fnmatch_lines(["Problems in 4 faults: 0."])
