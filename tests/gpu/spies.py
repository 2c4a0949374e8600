"""Records what a step asks of the device, where a CPU would show no difference."""

import contextlib
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from kobento.runners.cuda.draw import _draw

_READS = {"tolist", "item", "numpy", "cpu", "nonzero", "unique", "masked_select", "__array__"}
_READS |= {"__bool__", "__int__", "__float__", "__index__"}


@contextlib.contextmanager
def _kernels(record):
    """What Triton's interpreter does with their tensors is hidden."""
    run = type(_draw).run

    def spy(kernel, *arguments, **options):
        record(kernel.__name__)
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return run(kernel, *arguments, **options)

    with mock.patch.object(type(_draw), "run", spy):
        yield


@contextlib.contextmanager
def launches():
    """Triton's kernels, and every operation of torch that computes something."""
    names = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            is_same = torch.is_tensor(result) and args and torch.is_tensor(args[0]) and result._base is args[0]
            if not (function.is_view or is_same or "empty" in str(function)):
                names.append(str(function))
            return result

    with _kernels(names.append), Spy():
        yield names


@contextlib.contextmanager
def host_reads():
    """Each call that needs a tensor's values on the host, and so on a GPU would wait for a transfer."""
    names = []

    class Spy(TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            name = getattr(function, "__name__", "")
            by_mask = name.endswith("etitem__") and torch.is_tensor(args[1]) and args[1].dtype == torch.bool
            if name in _READS or by_mask:
                names.append(name)
            return function(*args, **kwargs or {})

    with _kernels(lambda _: None), Spy():
        yield names
