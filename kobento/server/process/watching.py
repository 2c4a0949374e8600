"""`kobento serve --watch` reloads a model when its files or its base's have changed, and then stayed as they are.

It polls. The system's notifications miss a network drive, a container's mount and a folder that is made anew, and a
library's pause would have to wait for a run's logs too, which never rest.
"""

import asyncio
import contextlib
from functools import partial

from kobento.engine.errors import ReloadFailed
from kobento.engine.serving.async_engine import AsyncEngine
from kobento.engine.serving.residency import ServedModel

POLL_SECONDS = 0.5
QUIET_POLLS = 4


async def watch(engine: AsyncEngine) -> None:
    await asyncio.gather(*(_follow(engine, served) for served in engine.models))


async def _follow(engine: AsyncEngine, served: ServedModel) -> None:
    from kobento.converters.sources import saved_state  # BentoML's supervisor never needs it

    read_state = partial(saved_state, served.spec.source, served.spec.base)
    state = read_state()
    handled_state = state  # each state gets one try, even if its reload fails
    quiet_polls = 0
    while True:
        await asyncio.sleep(POLL_SECONDS)
        previous_state = state
        state = await asyncio.to_thread(read_state)
        quiet_polls = quiet_polls + 1 if state == previous_state else 0
        if state != handled_state and quiet_polls >= QUIET_POLLS:
            handled_state = state
            if served.model or served.loading:  # any other is read when it is first used
                with contextlib.suppress(ReloadFailed):  # the engine has logged why
                    await engine.reload(served)
