"""The reference's command names its own files, where the user wrote the working tree's."""

from functools import partial

import pytest

from pytest_recbench.protocol.launching import Redirect
from pytest_recbench.protocol.paths import redirected
from pytest_recbench.rank import imports
from pytest_recbench.rank.loops.programs import with_paths_on_this_side


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("python {new}/train.py {new}/train.py.yaml", "python {old}/train.py {old}/train.py.yaml"),
        ("cd {new} && ls {new}-data /mnt{new}", "cd {old} && ls {new}-data /mnt{new}"),
        ("python '{new}/a (1).py' | tee log", "python '{old}/a (1).py' | tee log"),
        ("python ~/shop/train.py", "python {old}/train.py"),
        ("python train.py $HOME", "python train.py $HOME"),
    ],
)
def test_only_whole_words_are_moved(tmp_path, monkeypatch, line, expected):
    trees = {"new": str(tmp_path / "shop"), "old": str(tmp_path / "old/shop")}
    redirect = Redirect(source=trees["new"], target=trees["old"])
    monkeypatch.setattr(imports, "on_this_side", partial(redirected, redirect=redirect))
    monkeypatch.setenv("HOME", str(tmp_path))
    assert with_paths_on_this_side(line.format(**trees)) == expected.format(**trees)
