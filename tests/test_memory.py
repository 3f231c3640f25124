"""A container's memory, from the files of both versions of cgroups."""

import pytest

from pytest_recbench import memory

KINDS = "active_file 50\ninactive_file 100\n"
VERSION_2 = {"memory.max": "1000\n", "memory.current": "700\n", "memory.stat": KINDS}
VERSION_1 = {
    "memory/memory.limit_in_bytes": "1000\n",
    "memory/memory.usage_in_bytes": "700\n",
    "memory/memory.stat": KINDS + "total_inactive_file 100\n",
}


@pytest.fixture
def container(tmp_path, monkeypatch):
    def write(files):
        (tmp_path / "memory").mkdir()
        for name, text in files.items():
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    return write


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_a_container_has_what_its_limit_leaves_and_its_cached_files(container, files):
    container(files)
    assert (memory.total_memory(), memory.free_memory()) == (1000, 400)


def test_a_container_without_a_limit_has_the_memory_of_the_machine(container):
    container({**VERSION_2, "memory.max": "max\n"})
    assert memory.total_memory() >= memory.free_memory() > 1000
