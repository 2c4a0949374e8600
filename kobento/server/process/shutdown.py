"""On SIGTERM or Ctrl-C, the worker goes on answering until its work has ended.

uvicorn would stop accepting at once. BentoML's supervisor keeps the socket open, so a new connection would then hang.
uvicorn would also cut off what is left at its deadline, with no error.
"""

import asyncio
import signal
from types import FrameType
from typing import Any

from kobento.engine.serving.async_engine import AsyncEngine

_SIGNALS = signal.SIGTERM, signal.SIGINT
_SECONDS_TO_SEND = 2  # for the last bytes of the answers that have ended


def drain_on_signal(engine: AsyncEngine) -> None:
    """In the event loop, once uvicorn has set its handlers."""
    stop_server: Any = signal.getsignal(signal.SIGTERM)
    if not hasattr(stop_server, "__self__"):  # the app runs in another program's thread, as under a test client
        return
    config = stop_server.__self__.config
    loop = asyncio.get_running_loop()

    async def drain(number: int) -> None:
        await engine.drain(config.timeout_graceful_shutdown)
        config.timeout_graceful_shutdown = _SECONDS_TO_SEND
        stop_server(number, None)

    def on_signal(number: int, _: FrameType | None) -> None:
        asyncio.run_coroutine_threadsafe(drain(number), loop)

    for number in _SIGNALS:
        signal.signal(number, on_signal)
