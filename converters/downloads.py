"""This module fetches some files of one commit on the Hub, several at a time, and shows their progress as one."""

import atexit
import contextlib
import queue
import threading
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import tqdm

from kobento import load_progress

FILES_AT_ONCE = 8

Sizes = dict[str, int]  # the bytes of some of a repo's files, by their names


def fetch(repo: str, commit: str, sizes: Sizes, *, shown: bool, cache: Path | None = None) -> Path:
    """Downloads those of the files that the cache lacks, and returns their snapshot's folder.

    If it is `shown`, a terminal gets a bar, and the current load gets the progress. `snapshot_download` would list the
    commit, which some mirrors can't, and its threads would hold up Ctrl-C and a shutdown until they had finished.
    """

    def is_cached(name: str) -> bool:
        return isinstance(try_to_load_from_cache(repo, name, cache_dir=cache, revision=commit), str)

    if missing := {name: size for name, size in sizes.items() if not is_cached(name)}:
        with contextlib.closing(_Tally(repo, missing, shown=shown)) as tally:
            _Download(repo, commit, cache, tally).run()
    name = next(iter(sizes))
    file = hf_hub_download(repo, name, revision=commit, cache_dir=cache)  # only looks it up
    return Path(file).parents[name.count("/")]


def remove_unfinished() -> None:
    """Removes the files that this process is still downloading, for when it exits. No later download could use them."""
    for opened in psutil.Process().open_files():
        file = Path(opened.path)
        if file.suffix == ".incomplete" and file.parent.name == "blobs":
            file.unlink(missing_ok=True)


class _Tally:
    """A tally adds up how far several files have come. Any thread may report to it."""

    def __init__(self, repo: str, sizes: Sizes, *, shown: bool) -> None:
        self.sizes = sizes
        self._done = dict.fromkeys(sizes, 0)
        self._lock = threading.Lock()
        self._progress = load_progress.begin("downloading it") if shown else load_progress.LoadProgress()
        self._progress.total = sum(sizes.values())
        hidden = None if shown else True  # with None, tqdm shows a bar only on a terminal
        self._bar = tqdm(desc=repo, total=self._progress.total, unit="B", unit_scale=True, disable=hidden)

    def reached(self, name: str, count: int) -> None:
        """Notes that `count` bytes of a file have come. The sum never falls, and never passes the total."""
        with self._lock:
            more = min(count, self.sizes[name]) - self._done[name]
            if more > 0:
                self._done[name] += more
                self._progress.done += more
                self._bar.update(more)

    def meter(self, name: str) -> type[tqdm]:
        """Returns a class of bars that draw nothing, and report one file's bytes here.

        Xet makes two for a file, for the bytes that have arrived and for those that are written. The one ahead counts.
        """
        tally = self

        class Meter(tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **options | {"disable": True})

            def update(self, n: float = 1) -> None:
                self.n += n
                tally.reached(name, int(self.n))

        return Meter

    def close(self) -> None:
        """Ends the bar. What threads report from now on no longer reaches the load, which has gone on to other work."""
        with self._lock:
            self._progress = load_progress.LoadProgress()
            self._bar.close()


class _Download:
    """A download shares a tally's files among threads, from the largest to the smallest."""

    def __init__(self, repo: str, commit: str, cache: Path | None, tally: _Tally) -> None:
        self._repo = repo
        self._commit = commit
        self._cache = cache
        self._tally = tally
        self._waiting: queue.SimpleQueue[str] = queue.SimpleQueue()
        for name in sorted(tally.sizes, key=lambda name: -tally.sizes[name]):
            self._waiting.put(name)
        self._errors: list[Exception] = []
        self._stopped = threading.Event()  # no further file is begun

    def run(self) -> None:
        """Fetches every file, or raises the first error once the files under way have ended, since they can't resume.

        The caller's own thread takes the largest file, so that Ctrl-C reaches the library, which then stops Xet's
        transfers. The other threads are daemons, which no exit waits for.
        """
        largest = self._waiting.get()
        count = min(self._waiting.qsize(), FILES_AT_ONCE - 1)
        threads = [threading.Thread(target=self._work, name="kobento-download", daemon=True) for _ in range(count)]
        try:
            for thread in threads:
                thread.start()
            self._fetch(largest)
            self._work()
            for thread in threads:
                thread.join()
        except BaseException:
            self._stopped.set()
            atexit.register(remove_unfinished)
            raise
        if self._errors:
            raise self._errors[0]

    def _work(self) -> None:
        with contextlib.suppress(queue.Empty):
            while not self._stopped.is_set():
                self._fetch(self._waiting.get_nowait())

    def _fetch(self, name: str) -> None:
        meter = self._tally.meter(name)
        try:
            hf_hub_download(self._repo, name, revision=self._commit, cache_dir=self._cache, tqdm_class=meter)
        except Exception as error:
            self._errors.append(error)
            self._stopped.set()
        else:
            self._tally.reached(name, self._tally.sizes[name])  # the cache may have had it from another commit
