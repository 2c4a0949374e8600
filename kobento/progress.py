"""This is the progress bar of `LLM` and of batches."""

from tqdm import tqdm

SHOWN_AFTER_SECONDS = 2


class Progress(tqdm):  # type: ignore[type-arg]
    """This bar shows on standard error once the work has proved to be long. `update(0)` only keeps its clock going."""

    monitor_interval = 0  # tqdm would start a thread that never ends

    def __init__(self, total: int, done: int = 0, *, shown: bool = True) -> None:
        pacing = {"delay": SHOWN_AFTER_SECONDS, "mininterval": 0.5, "miniters": 0, "smoothing": 0}
        super().__init__(total=total, initial=done, unit=" requests", disable=not shown, **pacing)  # type: ignore[call-overload]
