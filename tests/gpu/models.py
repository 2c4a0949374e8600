from dataclasses import replace

import torch

from kobento.runners.cuda.decoder import FusedDecoder
from kobento.runners.hf.packed import PackedModel
from kobento.runners.selection import select
from tests import tiny

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def torch_model(family, fused, dtype, **changes):
    if not fused:
        return PackedModel(tiny.model(family, **changes).to(dtype))
    plan = tiny.plan(family, **changes)
    return FusedDecoder(plan.description.config, plan, str(dtype).removeprefix("torch."))


def choose_as_on_a_gpu(monkeypatch):
    """From now on, a model gets the runner that it would there."""
    candidates = select._candidates

    def of_a_gpu(plan, context):
        for candidate in candidates(replace(plan, device="cuda"), context):
            candidate.build.keywords["device"] = DEVICE
            yield candidate

    monkeypatch.setattr(select, "_candidates", of_a_gpu)
    monkeypatch.setattr("kobento.runners.hf.packed._kv_budget", lambda options, _: options.kv_bytes)
