"""The real service, with a fault to inject and a spy: `bentoml serve tests.server.faulty:Kobento`."""

import json
import threading
import time
from dataclasses import asdict

from kobento.engine.generation.choices import Choice
from kobento.engine.serving.async_engine import AsyncEngine
from kobento.engine.serving.generation import Generation
from kobento.server.routes import sse
from kobento.service import Kobento

__all__ = ["Kobento"]

_submit, _accept, _cancel = AsyncEngine.submit, Choice.accept, Generation.cancel
_cancelled = threading.Event()
_scripts = {}  # the tokens to give, by seed
_KEEP_ALIVE_SECONDS = sse.KEEP_ALIVE_SECONDS


async def submit(self, request):
    """A request whose last message is FAIL breaks at its tenth token. SLOW takes long, and DIE kills the engine.

    MUTE gets no token until a request is cancelled, and BLOCK holds up the event loop for a second.
    LATE pauses before its first two tokens, for much longer than its stream may be silent.
    SAY gives the text after it as the answer, and ends the turn.
    """
    last = request.messages[-1]["content"] if getattr(request, "messages", None) else None
    doomed = last == "FAIL"
    if doomed:
        request.options.update(seed=-13, ignore_eos=True, logit_bias={70: 100})
    if last == "SLOW":
        request.options.update(seed=-14)
    sse.KEEP_ALIVE_SECONDS = 0.02 if last == "LATE" else _KEEP_ALIVE_SECONDS
    if last == "LATE":
        request.options.update(seed=-16, logit_bias={70: 100})
    if isinstance(last, str) and last.startswith("SAY "):
        seed = -100 - len(_scripts)
        _scripts[seed] = self.find(request.model).model.inputs.tokenize(f"{last[4:]}<end>", False)
        request.options.update(seed=seed, ignore_eos=False)
    if last == "DIE":
        self.find(request.model).model.core.scheduler.schedule = None
    if last == "MUTE":
        request.options.update(seed=-15)
        _cancelled.clear()
    if blocks := last == "BLOCK":
        request.options.update(seed=-14)
    generation = await _submit(self, request)
    if blocks:
        time.sleep(1)  # noqa: ASYNC251
    return generation


def cancel(self):
    _cancel(self)
    _cancelled.set()


def accept(self, token, ranking):
    if not self.generated:
        print("SAMPLING", json.dumps(asdict(self.job.sampling)), flush=True)
    if self.job.sampling.seed == -13 and len(self.generated) == 10:
        time.sleep(0.2)  # so that the stream has started
        raise RuntimeError("injected at /secret/path")
    if self.job.sampling.seed == -14:
        time.sleep(0.05)
    if self.job.sampling.seed == -15:
        _cancelled.wait(60)
    if self.job.sampling.seed == -16 and len(self.generated) < 2:
        time.sleep(0.3)
    if script := _scripts.get(self.job.sampling.seed):
        token = script[len(self.answer)]
    return _accept(self, token, ranking)


AsyncEngine.submit, Choice.accept, Generation.cancel = submit, accept, cancel
