"""Private parts of torch's profiler and CUDA runtime."""

import torch


def profiler_is_running() -> bool:
    return torch._C._autograd._profiler_enabled()


def occupy_cuda_stream(clock_cycles: int) -> None:
    """Queue a kernel that spins for this long on the current stream, and return at once."""
    torch.cuda._sleep(clock_cycles)


def free_cublas_workspaces() -> None:
    """Hand them back to the allocator. The next matrix product on each stream takes a new one."""
    torch._C._cuda_clearCublasWorkspaces()


def cuda_waits() -> list[tuple[object, str, str]]:
    """Return the owner, the name and a label of each call that makes the host wait for a GPU.

    `torch.cuda.synchronize` is caught in `torch._C`, since users may have imported it by name.
    """
    return [
        (torch._C, "_cuda_synchronize", "synchronize"),
        (torch._C, "_accelerator_synchronizeDevice", "synchronize"),
        (torch.cuda.Stream, "synchronize", "wait for a stream"),
        (torch.cuda.Event, "synchronize", "wait for an event"),
    ]


DataLoaderIterator = torch.utils.data.dataloader._BaseDataLoaderIter
"""The base of what `iter(loader)` returns. Its `__next__` is where a step waits for a batch."""
