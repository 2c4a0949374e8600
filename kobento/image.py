"""This module describes the container image, from `bentoml build --arg NAME=VALUE`.

constraints.txt lists the Python packages.
"""

from typing import Literal
from urllib.parse import urlsplit

import bentoml
from pydantic import BaseModel, model_validator

from kobento.bundle import BUNDLE, PREPARED

WHEELS = "wheels"

# A fresh container would otherwise compile the kernels and the bytecode at every start.
_CODE = ("kobento", "runners", "converters")
_PREPARE = (
    f"cd src && python -m kobento.runners.cpu.precompile {PREPARED.name}"
    f" && python -m compileall -q --invalidation-mode checked-hash {' '.join(_CODE)}"
)


class BuildArguments(BaseModel):
    torch: str = ""  # a file's name in wheels/, or an index's URL; by default, torch comes with the other packages
    flavour: Literal["cpu", "cuda"] | None = None  # by default cpu if `torch` is given
    base_image: str = ""

    @model_validator(mode="after")
    def _check(self) -> "BuildArguments":
        if self.flavour == "cpu" and not self.torch:
            raise ValueError("The cpu flavour needs torch's CPU build: name its wheel or its index as `torch`.")
        if urlsplit(self.torch).username or urlsplit(self.torch).query:
            raise ValueError("The index's URL would be stored in the Bento, so it can't hold a password or token.")
        return self

    @property
    def for_cuda(self) -> bool:
        return self.flavour == "cuda" or not self.torch

    def image(self) -> bentoml.images.Image:
        image = bentoml.images.Image(base_image=self.base_image, lock_python_packages=False)
        if self.for_cuda:  # Triton builds a small launcher when it first runs
            image.run("apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev")
        if "://" in self.torch:  # only torch's own page of the index, so that nothing else comes from there
            image.python_packages(f"--find-links {self.torch.rstrip('/')}/torch/")
        elif self.torch:
            image.build_include(WHEELS).python_packages(f"./{WHEELS}/{self.torch}")
        image.python_packages(*(BUNDLE / "constraints.txt").read_text().splitlines())
        return image.build_include(*_CODE).run(_PREPARE)
