"""Captures steps as CUDA graphs, and leaves the process fit for more work if that fails."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch

from kobento.runners.hf import capture_lock
from kobento.runners.torch_private_names import end_abandoned_pool

Work = Callable[[], None]

# Another thread's allocations and copies don't break a capture in this mode.
_ERROR_MODE = "thread_local"

# These are guarded by the capture lock.
_idle_streams: list[torch.cuda.Stream] = []  # reused, since torch has only 32, and cuBLAS keeps a workspace for each
_abandoned: list[torch.cuda.CUDAGraph] = []  # kept, since the allocator of pinned memory may still point to them


class CaptureFailed(Exception):
    """A step can't be a graph, though it may still run launch by launch. The message is the cause."""


class Capturer:
    """Owns one runner's graphs, which all go when it does. It must not be used again after a failure.

    They are captured on one stream, because a memory pool reuses only the blocks of the same stream. No other runner
    may have that stream meanwhile: its graphs would share a cuBLAS workspace with these, and torch 2.13 frees that
    workspace when any one of them is destroyed.
    """

    def __init__(self) -> None:
        with capture_lock.held():
            self._stream = _idle_streams.pop() if _idle_streams else torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        retire = partial(_retire, self._graphs, self._stream)
        weakref.finalize(self, capture_lock.when_free, retire).atexit = False

    def capture(self, step: Work) -> Work:
        """Captures the step as a graph, and returns the function that replays it.

        A first run compiles the kernels, and its errors are raised as they are. A later error is a CaptureFailed.
        """
        serving_stream = torch.cuda.current_stream()
        # `torch.cuda.graph` is not used, because it leaves the thread on the capture's stream after a failure.
        with capture_lock.held(), torch.cuda.stream(self._stream):
            self._stream.wait_stream(serving_stream)
            try:
                step()
            finally:
                serving_stream.wait_stream(self._stream)
            torch.cuda.empty_cache()  # during a capture, the allocator can't free its cache to make room
            self._graphs.append(torch.cuda.CUDAGraph())
            try:
                self._record(self._graphs[-1], step)
            except Exception as error:
                raise CaptureFailed(repr(error)) from error
        return partial(self._replay, len(self._graphs) - 1)

    def _replay(self, index: int) -> None:
        self._graphs[index].replay()

    def _record(self, graph: torch.cuda.CUDAGraph, step: Work) -> None:
        graph.capture_begin(self._pool, capture_error_mode=_ERROR_MODE)
        try:
            step()
        except BaseException:
            with suppress(RuntimeError):  # ending it fails too, and says only that there was an earlier error
                self._end(graph)
            raise
        self._end(graph)

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        """Ends the capture. If CUDA has invalidated it, this does the clearing up that torch skips before 2.13.

        Otherwise the allocator would never free its cache again, and the random generator would refuse to draw.
        """
        try:
            graph.capture_end()
        except RuntimeError:
            if end_abandoned_pool(self._pool):
                _abandoned.append(graph)
                _free_the_generator()
            raise


def _free_the_generator() -> None:
    """Captures a trivial graph, since only a capture that ends well takes the generator out of its capturing state."""
    counter = torch.zeros(1, device=torch.cuda.current_stream().device)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode=_ERROR_MODE)
    counter.add_(1)
    graph.capture_end()


def _retire(graphs: list[torch.cuda.CUDAGraph], stream: torch.cuda.Stream) -> None:
    graphs.clear()
    _idle_streams.append(stream)


def capturer_on(device: str) -> Capturer | None:
    """Returns a new Capturer, or None on a CPU, where a step is simply called again."""
    return Capturer() if device == "cuda" else None
