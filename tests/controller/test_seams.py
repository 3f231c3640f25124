"""The ways in for those who extend the plugin: the hosts' hook, and the protocol's log."""

TEST = "def test_a(process_group): assert process_group.size() == 2"


def test_a_conftest_can_supply_the_hosts(project):
    project.write(
        "conftest.py",
        """
        def pytest_recbench_make_hosts():
            from pytest_recbench.controller.groups.hosts import LocalPool

            class Noting(LocalPool):
                def hosts(self, count, waiting):
                    open("asked", "w").write(str(count))
                    return super().hosts(count, waiting)

                def instructions(self):
                    return ["hosts from the conftest"]

            return Noting()
        """,
    )
    project.write("test_it.py", TEST)
    run = project.run()
    assert run.outcomes == {"test_a": "passed"}
    assert "recbench: hosts from the conftest" in run.text
    assert (project.path / "asked").read_text() == "1"


def test_debug_logs_the_protocol_without_the_environment(project, monkeypatch):
    monkeypatch.setenv("A_TOKEN", "not-for-logs")
    project.write("test_it.py", TEST)
    assert project.run("--debug").status == 0
    log = (project.path / "pytestdebug.log").read_text()
    assert "to rank 1 of group 0: Setup(id='test_it.py::test_a'" in log
    assert "from rank 0 of group 0: PhaseDone(outcome='passed'" in log
    assert "not-for-logs" not in log
    assert "\0" not in log, "a rank has emptied the file"
