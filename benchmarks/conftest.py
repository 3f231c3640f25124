"""The quick set runs by default. `-m full` runs the rest, and `-m "full or not full"` both."""


def pytest_configure(config):
    config.addinivalue_line("markers", "full: part of the full matrix, which runs only under -m")


def pytest_collection_modifyitems(config, items):
    devices = config.getoption("recbench_gpus") or config.getoption("recbench_cpus") or 0

    def is_wanted(item):
        # An odd number of devices cannot hold two replicas, and a strict run fails for a skip.
        if item.name == "test_2d_parallel" and devices % 2:
            return False
        return config.option.markexpr or not item.get_closest_marker("full")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)
