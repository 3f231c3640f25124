import io
import subprocess
import sys

import pytest

from pytest_recbench._compat import names, pytest_internals


@pytest.fixture
def run(pytester, monkeypatch):
    """Runs a test file in a pytest of its own, within this process."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(source, *options):
        pytester.makepyfile(
            "import pytest\nfrom pytest_recbench._compat import pytest_internals\n" + source
        )
        return pytester.inline_run(*options)

    return run


@pytest.fixture
def layered():
    return "outer"


class TestOverriding:
    @pytest.fixture
    def layered(self, layered, tmp_path):
        return "inner"

    def test_fixture_definitions_are_transitive_and_end_with_the_override(self, layered, request):
        definitions = pytest_internals.fixture_definitions(request.node)
        assert "tmp_path" in definitions
        assert [one.argnames for one in definitions["layered"]] == [(), ("layered", "tmp_path")]


def test_a_generated_module_is_collected_in_place_of_its_file(pytester, run):
    pytester.makefile(".made", "not Python")
    pytester.makeconftest("""
        import types
        from pytest_recbench._compat.pytest_internals import GeneratedModule

        class Made(GeneratedModule):
            def make_module(self):
                module = types.ModuleType("made")
                module.test_made = lambda: None
                return module

        def pytest_collect_file(file_path, parent):
            if file_path.suffix == ".made":
                return Made.from_parent(parent, path=file_path)
    """)
    run("").assertoutcome(passed=1)


def test_a_fixture_can_be_set_up_late(request):
    assert pytest_internals.fixture_value(request.node, "layered") == "outer"


def test_only_scopes_that_do_not_hold_the_item_are_torn_down(run):
    source = """
ended = []

@pytest.fixture(scope="module")
def wide():
    yield
    ended.append("module")

class TestFirst:
    @pytest.fixture(scope="class")
    @classmethod
    def narrow(cls):
        yield
        ended.append("class")

    def test_it(self, wide, narrow, request):
        pytest_internals.tear_down_other_scopes(request.session.items[-1])
        assert ended == ["class"]

def test_last(): pass
"""
    run(source).assertoutcome(passed=2)


@pytest.mark.filterwarnings("ignore::pytest.PytestDeprecationWarning")
def test_options_are_found_inside_and_outside_groups():
    parser = pytest.Parser()
    parser.addoption("--loose")
    parser.getgroup("some").addoption("--grouped")
    assert pytest_internals.has_option(parser, "--loose")
    assert pytest_internals.has_option(parser, "--grouped")
    assert not pytest_internals.has_option(parser, "--absent")


def test_capture_is_seen_to_be_suspended(run):
    source = """
def test_it(pytestconfig, capsys):
    assert pytest_internals.is_capturing(pytestconfig)
    with capsys.disabled():
        assert not pytest_internals.is_capturing(pytestconfig)
"""
    run(source).assertoutcome(passed=1)


def test_the_terminal_can_be_redirected(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    config, file = pytester.parseconfigure(), io.StringIO()
    pytest_internals.redirect_terminal(config, file)
    config.pluginmanager.get_plugin("terminalreporter").write_line("hello")
    assert file.getvalue() == "hello\n"


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests came with pytest 9")
def test_serialized_subtests_keep_their_context(run, pytestconfig):
    recorder = run("def test_it(subtests):\n    with subtests.test('the label'): pass")
    reports = recorder.getreports("pytest_runtest_logreport")
    (report,) = [one for one in reports if isinstance(one, pytest.SubtestReport)]
    data = pytestconfig.hook.pytest_report_to_serializable(config=pytestconfig, report=report)
    assert "the label" in pytest_internals.subtest_context(data)


def test_keywords_are_parsed_as_pytest_does():
    matches = pytest_internals.keyword_matcher("Train and not row")
    assert matches("test_train[table_wise]")
    assert not matches("test_train[row_wise]")


def test_pytests_frames_are_in_the_named_package():
    assert pytest.Config.__module__.partition(".")[0] == names.PYTEST_PACKAGE


def test_the_coverage_file_is_known_under_pytest_cov(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("COVERAGE_FILE", "chosen")
    pytester.makepyfile("""
        from pytest_recbench._compat.pytest_internals import coverage_data_file

        def test_it(pytestconfig):
            assert coverage_data_file(pytestconfig).endswith("chosen")
    """)
    pytester.runpytest_subprocess("-p", "pytest_cov.plugin", "--cov=.").assert_outcomes(passed=1)


def test_exit_handlers_can_run_before_a_hard_exit():
    source = (
        "import atexit, os; from pytest_recbench._compat.interpreter import run_exit_handlers; "
        "atexit.register(os._exit, 7); run_exit_handlers(); os._exit(0)"
    )
    assert subprocess.run([sys.executable, "-c", source], check=False).returncode == 7


def test_a_disowned_finalizer_does_not_run_at_exit():
    source = (
        "import os, weakref; from pytest_recbench._compat.interpreter import disown_finalizers; "
        "weakref.finalize(os, print, 1); disown_finalizers(); weakref.finalize(os, print, 2)"
    )
    assert subprocess.check_output([sys.executable, "-c", source]) == b"2\n"


def test_a_skip_is_reported_at_the_test(run):
    source = """
def elsewhere(): raise pytest_internals.skip_at_the_test("why")
def test_a():
    elsewhere()
"""
    (report,) = run(source).listoutcomes()[1]
    assert report.longrepr[1] == report.location[1] + 1
