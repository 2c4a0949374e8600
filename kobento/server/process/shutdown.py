"""On SIGTERM or Ctrl-C, the worker goes on answering until its work has ended.

uvicorn would stop accepting at once. BentoML's supervisor keeps the socket open, so a new connection would then hang.
uvicorn would also cut off what is left at its deadline, with no error.
"""

import asyncio
import signal
from types import FrameType

from kobento.engine.serving.async_engine import AsyncEngine
from kobento.server.middleware.private_names import find_uvicorn_server

_SIGNALS = signal.SIGTERM, signal.SIGINT
_SECONDS_TO_SEND = 2  # for the last bytes of the answers that have ended


def drain_on_signal(engine: AsyncEngine) -> None:
    """Makes the signals drain the engine first. Call it in the event loop, once uvicorn has set its handlers."""
    server = find_uvicorn_server()
    if server is None:
        return
    loop = asyncio.get_running_loop()

    async def drain(number: int) -> None:
        await engine.drain(server.grace_seconds)
        server.stop(number, grace_seconds=_SECONDS_TO_SEND)

    def on_signal(number: int, _: FrameType | None) -> None:
        asyncio.run_coroutine_threadsafe(drain(number), loop)

    for number in _SIGNALS:
        signal.signal(number, on_signal)
