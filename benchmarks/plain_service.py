"""The plain script as a BentoML service, and nothing else. It shows what BentoML itself adds to a start."""

import bentoml

from benchmarks import plain_script


@bentoml.service
class Plain:
    @bentoml.api
    def answer(self, folder: str) -> str:
        return plain_script.answer(folder)
