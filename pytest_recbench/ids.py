"""The parts of a test's id, such as `models/test_dlrm.py::test_step[row_wise-64]`."""


def file_of(test_id: str) -> str:
    return test_id.partition("::")[0]


def function_of(test_id: str) -> str:
    """Return the id without its parameters. A bracket in the file's path is left alone."""
    file, separator, name = test_id.partition("::")
    return file + separator + name.partition("[")[0]


def case_of(test_id: str) -> str:
    """Return the id's parameters without their brackets, or "" if there are none."""
    return test_id.removeprefix(function_of(test_id))[1:-1]
