"""The real service, with a fault to inject and a spy: `bentoml serve tests.server.faulty:Kobento`."""

import json
import time
from dataclasses import asdict

from kobento.engine.jobs import Choice
from kobento.engine.serving.async_engine import AsyncEngine
from kobento.service import Kobento

__all__ = ["Kobento"]

_submit, _accept = AsyncEngine.submit, Choice.accept


async def submit(self, request):
    """A request whose last message is FAIL breaks at its tenth token. SLOW takes long, and DIE kills the engine."""
    doomed = request.messages and request.messages[-1]["content"] == "FAIL"
    if doomed:
        request.options.update(seed=-13, ignore_eos=True, logit_bias={70: 100})
    if request.messages and request.messages[-1]["content"] == "SLOW":
        request.options.update(seed=-14)
    if request.messages and request.messages[-1]["content"] == "DIE":
        self.find(request.model).model.core.scheduler.schedule = None
    return await _submit(self, request)


def accept(self, token, ranking):
    if not self.generated:
        print("SAMPLING", json.dumps(asdict(self.job.sampling)), flush=True)
    if self.job.sampling.seed == -13 and len(self.generated) == 10:
        time.sleep(0.2)  # so that the stream has started
        raise RuntimeError("injected at /secret/path")
    if self.job.sampling.seed == -14:
        time.sleep(0.05)
    return _accept(self, token, ranking)


AsyncEngine.submit, Choice.accept = submit, accept
