"""A stand-in on the CPU for torch's streams and graphs. A graph records torch's calls, and replays them.

It keeps the rules of CUDA's stream capture, and of torch's CUDAGraph and caching allocator, that Kobento depends on.
On a GPU, the same tests run on the real ones.
"""

import contextlib
import itertools
import threading
import weakref
from collections import Counter

import torch
from torch.overrides import TorchFunctionMode

TOTAL_BYTES = 16 << 20
_READS = {"tolist", "item", "numpy", "cpu", "__bool__", "__int__", "__float__"}


class Stream:
    device = "cpu"

    def wait_stream(self, other):
        """Does nothing, since a CPU's work is done when its call returns."""


class StandIn:
    """Before torch 2.13, an invalid capture's end raises before it has told the allocator and the random generator."""

    def __init__(self, monkeypatch):
        self.clears_up_after_invalid_captures = False
        self.capture = None  # the Graph that is being captured
        self.pools_capturing = set()
        self.pool_users = Counter()
        self.pool_bytes = Counter()  # by pool and stream, since a block is reused only on the stream that it is from
        self.generator_capturing = False
        self.graphs = weakref.WeakSet()
        self._default_stream = Stream()
        self._thread = threading.local()
        pools = itertools.count(1)
        rand = torch.rand
        replacements = {
            "Stream": Stream,
            "stream": self._on_stream,
            "default_stream": lambda: self._default_stream,
            "current_stream": self.current_stream,
            "current_device": lambda: 0,
            "CUDAGraph": lambda: Graph(self),
            "graph_pool_handle": lambda: (0, next(pools)),
            "is_current_stream_capturing": lambda: bool(self.capture) and self.capture.stream is self.current_stream(),
            "synchronize": self.break_any_capture,
            "empty_cache": self._empty_cache,
            "memory_reserved": self.pool_bytes.total,
            "mem_get_info": lambda: (TOTAL_BYTES - self.pool_bytes.total(), TOTAL_BYTES),
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", lambda _, pool: self.end_pool(pool), raising=False)
        monkeypatch.setattr(torch._C, "_cuda_releasePool", lambda _, pool: self.release_pool(pool), raising=False)
        monkeypatch.setattr(torch, "rand", lambda *sizes, **options: self._drawn(rand(*sizes, **options)))

    def current_stream(self):
        return getattr(self._thread, "stream", self._default_stream)

    @contextlib.contextmanager
    def _on_stream(self, stream):
        before = self.current_stream()
        self._thread.stream = stream
        try:
            yield
        finally:
            self._thread.stream = before

    def break_any_capture(self):
        if self.capture:
            self.capture.invalidated = True
            raise RuntimeError("operation not permitted when stream is capturing")

    def _empty_cache(self):
        self.break_any_capture()
        if self.pools_capturing:
            raise RuntimeError("the allocator is marked as capturing")
        for pool, stream in list(self.pool_bytes):
            if not self.pool_users[pool]:
                del self.pool_bytes[pool, stream]

    def _drawn(self, numbers):
        if self.generator_capturing:
            raise RuntimeError("the generator is marked as capturing")
        return numbers

    def end_pool(self, pool):
        if pool not in self.pools_capturing:
            raise RuntimeError("not currently recording to this pool")
        self.pools_capturing.remove(pool)

    def release_pool(self, pool):
        self.pool_users[pool] -= 1
        assert self.pool_users[pool] >= 0


class Graph:
    def __init__(self, card):
        self.stream = None
        self.invalidated = False
        self._card = card
        self._ended = False
        self._lost_its_workspace = False
        card.graphs.add(self)

    def capture_begin(self, pool=None, capture_error_mode="global"):
        card = self._card
        card.break_any_capture()
        assert capture_error_mode == "thread_local"  # or another model's allocations would break it
        assert card.current_stream() is not torch.cuda.default_stream()
        self.stream = card.current_stream()
        self._pool = pool or torch.cuda.graph_pool_handle()
        card.pools_capturing.add(self._pool)
        card.pool_users[self._pool] += 1
        card.generator_capturing = True
        card.capture = self
        self._recorder = _Recorder(card).__enter__()

    def capture_end(self):
        card = self._card
        self._recorder.__exit__(None, None, None)
        card.capture = None
        card.pool_bytes[self._pool, self.stream] = max(card.pool_bytes[self._pool, self.stream], self._recorder.largest)
        if not self.invalidated or card.clears_up_after_invalid_captures:
            card.end_pool(self._pool)
            card.generator_capturing = False
        if self.invalidated:
            raise RuntimeError("operation failed due to a previous error during capture")
        self._ended = True

    @torch.inference_mode()
    def replay(self):
        assert self._ended
        assert not self._lost_its_workspace
        for function, arguments, options, first_result in self._recorder.calls:
            result = function(*arguments, **options)
            if torch.is_tensor(result):
                first_result.copy_(result)

    def __del__(self):
        if self._card.capture:
            self._card.capture.invalidated = True
        if self._ended:
            self._card.release_pool(self._pool)
            for other in self._card.graphs:  # torch 2.13 frees the stream's cuBLAS workspace
                if other.stream is self.stream:
                    other._lost_its_workspace = True


class _Recorder(TorchFunctionMode):
    """Keeps a capture's calls. Its largest result stands for the memory that it takes."""

    def __init__(self, card):
        super().__init__()
        self.calls = []
        self.largest = 0
        self._card = card

    def __torch_function__(self, function, _, args=(), kwargs=None):
        if getattr(function, "__name__", "") in _READS:
            self._card.break_any_capture()
        result = function(*args, **kwargs or {})
        self.calls.append((function, args, kwargs or {}, result))
        if torch.is_tensor(result):
            self.largest = max(self.largest, result.nbytes)
        return result
