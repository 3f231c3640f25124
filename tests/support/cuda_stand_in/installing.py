"""Putting each part of the stand-in in place, once the library that it changes has loaded."""

import ctypes
import gc
import importlib
import importlib.machinery
import os
import subprocess
import sys

from . import PRELOAD_VARIABLE, driver, nvml

_PARTS = {
    "torch": ["torch_cuda", "tensors", "operators", "profiler", "nccl"],
    "torch.distributed.tensor._sharding_prop": ["dtensor"],
    "fbgemm_gpu.split_table_batched_embeddings_ops_training": ["fbgemm"],
    "fbgemm_gpu.split_table_batched_embeddings_ops_inference": ["fbgemm"],
}
"""The modules of this package to install after each library."""
_LIBRARIES = {"libcuda.so.1": driver.Library, "libnvidia-ml.so.1": nvml.Library}


def install():
    _replace_shared_libraries()
    _reach_isolated_interpreters()
    if driver.gpu_count():
        sys.meta_path.insert(0, _AfterImport())
        os.register_at_fork(before=_preload)


def _preload():
    if "torch" in sys.modules and PRELOAD_VARIABLE in os.environ and not driver.process.first_user:
        for name in os.environ[PRELOAD_VARIABLE].split(","):
            importlib.import_module(name)
        driver.process.first_user = None
        gc.freeze()


def _replace_shared_libraries():
    class CDLL(ctypes.CDLL):
        def __new__(cls, name, *_, **__):
            return _LIBRARIES[name]() if name in _LIBRARIES else super().__new__(cls)

    ctypes.CDLL = CDLL


def _reach_isolated_interpreters():
    """A real driver is there for `python -I -S` too, but those options would skip this one."""
    plain = subprocess.Popen.__init__

    def start(process, args, *rest, **options):
        if isinstance(args, list) and args[0] == sys.executable and "-c" in args:
            code = args.index("-c")
            args = [arg for arg in args[:code] if arg not in ("-I", "-S")] + args[code:]
        plain(process, args, *rest, **options)

    subprocess.Popen.__init__ = start


class _AfterImport:
    def find_spec(self, name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _PARTS else None
        if spec:
            load = spec.loader.exec_module

            def load_and_change(module):
                load(module)
                for part in _PARTS[name]:
                    importlib.import_module(f".{part}", __package__).install(module)

            spec.loader.exec_module = load_and_change
        return spec
