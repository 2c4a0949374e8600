"""Helpers that run the engine without a server."""

import json
from pathlib import Path

from kobento.engine.jobs import Ended
from kobento.engine.models.model import load_model
from kobento.engine.requests import Delta, Request
from kobento.engine.specs import ModelSpec
from kobento.runners.base import RunnerOptions
from kobento.runners.loading.plan import plan_load

ROOT = Path(__file__).parents[1]
CHECKPOINTS = ROOT / "tests" / "checkpoints"
DEMO = ROOT / "demo" / "best_model.jld2"

# The largest error of a logit, as a share of the largest logit. They are the tests' own, whatever the product allows.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.05, "float16": 0.05, "int8": 0.15, "int4": 0.5}


def load(folder, weights="auto", kv_bytes=1 << 28, **spec):
    return load_model(plan_load(folder, RunnerOptions(weights, 2, kv_bytes)), ModelSpec("test", str(folder), **spec))


def user(text):
    return {"role": "user", "content": text}


def ask(text, **options):
    return Request([user(text)], options=options)


def drain(model):
    """Steps until all jobs have ended. Returns each job's events."""
    events = {}
    while True:
        for job, event in model.core.take_events():
            events.setdefault(job, []).append(event)
        if not model.core.busy:
            return events
        model.core.step()


def run(model, *requests):
    """All at once. Returns the events of each."""
    jobs = [model.inputs.prepare(request) for request in requests]
    for job in jobs:
        model.core.add(job)
    events = drain(model)
    return [events[job] for job in jobs]


def text_of(events, choice=0):
    assert events[-1] == Ended()
    return "".join(event.text for event in events if isinstance(event, Delta) and event.choice == choice)


def whole(events):
    text_of(events)
    total = Delta(0)
    for delta in events[:-1]:
        total.extend(delta)
    return total


def answer(model, request):
    return text_of(run(model, request)[0])


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
