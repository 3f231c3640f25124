"""Telling libraries' files from the project's."""

from pathlib import Path

import pytest

from pytest_recbench.protocol.paths import in_project, is_library, within_packages


@pytest.mark.parametrize("folder", ["site-packages", "dist-packages"])
def test_an_installed_package_is_a_library_wherever_it_lies(folder):
    path = f"/project/env/lib/{folder}/torchrec/modules.py"
    assert within_packages(path) == "torchrec/modules.py"
    assert is_library(path)
    assert not in_project(Path(path), Path("/project"))


def test_a_folder_with_a_similar_name_is_the_projects():
    assert in_project(Path("/project/my-site-packages/a.py"), Path("/project"))
