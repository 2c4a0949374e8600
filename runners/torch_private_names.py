"""The only file that uses torch's private names. tests/test_private_names.py checks that they are still there."""

from typing import Any


def offset_in_file(storage: Any) -> int:
    """Returns where a storage that was loaded to the meta device starts in its file.

    torch's notes on serialization give this attribute as the way to find that.
    """
    offset: int = storage._checkpoint_offset
    return offset


def end_abandoned_pool(pool: tuple[int, int]) -> bool:
    """Ends and releases a graphs' memory pool that the allocator still takes for capturing. Returns whether it did so.

    These are the two calls with which `torch.cuda.use_mem_pool` ends.
    """
    import torch

    device = torch.cuda.current_device()
    try:
        torch._C._cuda_endAllocateToPool(device, pool)
    except RuntimeError:  # torch has ended it itself, and a second release could free the memory of live graphs
        return False
    torch._C._cuda_releasePool(device, pool)
    return True
