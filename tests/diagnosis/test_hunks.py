"""Reading a diff's hunks, and undoing them, through real git."""

import random
import shutil
from pathlib import PurePath

import pytest

from pytest_recbench import git
from pytest_recbench.controller.rank_manager import as_revert
from pytest_recbench.controller.trials.trial import Changes
from pytest_recbench.launcher import checkouts

LINES = [b"a = 1\n", b"\n", b"b\r\n", b"caf\xe9\n", b"diff --git a/x b/x\n", b"-- x\n", b"@@\n"]
LINES += [b"\\ x\n", b"+ x\n", b"page\x0cbreak\n", b"old\rmac\n"]
NAMES = ["a.py", "with space.yaml", "naïve.gin", 'quo"te.txt', "deep/er/b.py", "-dash"]


def hunks_of(project):
    found = git.differences(project.path, "HEAD", None)
    changes = Changes(project.path, "HEAD", None, *({*map(PurePath, names)} for names in found))
    return changes.hunks(changes.untracked)


def undone(project, hunks, folder):
    for name in [*git.tracked(project.path), *git.untracked(project.path)]:
        checkouts.copy(project.path, name, folder / "copy")
    git.export(project.path, "HEAD", folder / "original")
    checkouts.revert(folder / "copy", folder / "original", list(map(as_revert, hunks)))
    return folder / "copy"


def contents(folder):
    return {name: (folder / name).read_bytes() for name in NAMES if (folder / name).exists()}


@pytest.mark.parametrize("seed", range(12))
def test_undoing_every_hunk_gives_back_the_commit(project, tmp_path, seed):
    chance = random.Random(seed)

    def scribble():
        for name in NAMES:
            text = b"".join(chance.choices(LINES, k=chance.randrange(12)))
            path = project.write(name, "")
            path.write_bytes(text + chance.choice([b"", b"", b"no newline", b"\0"]))
            if chance.random() < 0.15:
                path.unlink()

    scribble()
    project.commit()
    before = contents(project.path)
    scribble()
    project.git("add", "-A")
    project.git("config", "diff.noprefix", "true")
    project.git("config", "diff.suppressBlankEmpty", "true")
    hunks = hunks_of(project)
    copy = contents(undone(project, hunks, tmp_path))
    assert sorted(copy.values()) == sorted(before.values()), "though a file may have been renamed"


def test_one_hunk_is_undone_alone_in_a_file_that_was_moved(project, tmp_path):
    text = "".join(f"setting_{n} = {n}\n" for n in range(20))
    project.write("old.py", text).chmod(0o755)
    project.commit()
    project.git("mv", "old.py", "new.py")
    project.write("new.py", "import os\n" + text.replace("= 9", "= 99"))
    added, edited = hunks_of(project)
    assert [(one.path, one.line) for one in (added, edited)] == [("new.py", 1), ("new.py", 11)]
    copy = undone(project, [edited], tmp_path) / "new.py"
    assert (copy.read_text(), copy.stat().st_mode & 0o100) == ("import os\n" + text, 0o100)


def test_a_link_is_undone_as_a_link_and_its_target_is_left_alone(project, tmp_path):
    outside = tmp_path / "outside"
    outside.write_text("precious\n")
    link = project.path / "config.yaml"
    link.symlink_to("small.yaml")
    project.commit()
    link.unlink()
    link.symlink_to(outside)
    copy = undone(project, hunks_of(project), tmp_path)
    assert str((copy / "config.yaml").readlink()) == "small.yaml"
    assert outside.read_text() == "precious\n"


def test_a_submodule_is_undone_as_a_whole(project, tmp_path):
    project.write("library/ops.py", "OLD = 1\n")
    for command in ("init -q", "add -A", "commit -qm One"):
        project.git(*command.split(), cwd="library")
    project.git("init", "-q")
    project.git("submodule", "add", "-q", "./library", "library")
    project.commit()
    project.write("library/ops.py", "NEW = 1\n")
    project.git("commit", "-qam", "Two", cwd="library")
    for hunks, text in (([], "NEW = 1\n"), (hunks_of(project), "OLD = 1\n")):
        shutil.rmtree(tmp_path / "work", ignore_errors=True)
        assert (undone(project, hunks, tmp_path / "work") / "library/ops.py").read_text() == text
