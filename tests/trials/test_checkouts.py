"""Only the latest copies of the candidate are kept on disk."""

from pathlib import Path

import pytest

from pytest_recbench.errors import RecbenchError
from pytest_recbench.launcher.checkouts import Checkouts
from pytest_recbench.protocol.launching import Job, Revert, Undo


@pytest.fixture
def copy(project, tmp_path_factory):
    project.write("model.py", "")
    project.commit()
    checkouts, root = Checkouts(tmp_path_factory.mktemp("copies"), project.path), str(project.path)
    job = Job(args=[], cwd=root, rootdir=root, project=root, files={}, has_cache=False)

    def copy(name, *reverts):
        undo = Undo(candidate=None, reverts=reverts)
        side = job.model_copy(update={"revision": "HEAD", "reference": name, "undo": undo})
        return Path(checkouts.moved_into(side).redirect.target, "model.py")

    return copy


def test_a_copy_that_was_removed_is_made_again(copy):
    assert [file.exists() for file in list(map(copy, "abc"))] == [False, True, True]
    assert copy("a").exists()


def test_a_copy_that_failed_does_not_take_a_later_one_with_it(copy):
    with pytest.raises(RecbenchError, match="cannot check the project out"):
        copy("a", Revert(path="gone.py", old_path="gone.py", lines=(0, 1)))
    assert all(file.exists() for file in list(map(copy, "bc")))
