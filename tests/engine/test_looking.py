"""A tower where it meets the rest of the engine: fair shares, guessing, and files that change."""

# ruff: noqa: F811

import gc
import shutil
import weakref

import pytest

from kobento.engine.errors import ModelUnavailable
from kobento.runners.cpu.tower import FusedTower
from tests.engine.test_drafting import (  # noqa: F401
    any_model_gets_its_copy_at_once,
    share_kept,
    three_guesses,
    with_copy,
)
from tests.pictures import seeing
from tests.pictures.conftest import folder_of  # noqa: F401
from tests.pictures.seeing import picture, request, shows
from tests.support import load, run


def test_a_flood_of_small_pictures_starves_no_large_one(folder_of):
    model = load(folder_of("gemma4"), max_image_tokens=280)
    large = model.inputs.prepare(request(shows(picture(0)), max_tokens=1))
    seeds = iter(range(1, 100))
    small = []
    for step in range(200):
        small = [job for job in small if job.unfinished]
        while len(small) < 4:
            small.append(model.inputs.prepare(request(shows(picture(next(seeds)), detail="low"), max_tokens=1)))
            model.core.add(small[-1])
        if step == 0:
            model.core.add(large)
        model.core.step()
        if not large.unfinished:
            break
    assert not large.unfinished
    assert 4 < next(seeds) < 40


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5"])
def test_guesses_after_a_picture_change_no_bit(family, folder_of, three_guesses):
    model = with_copy(load(folder_of(family), max_image_tokens=70))
    assert share_kept(model, request(shows(picture(1), "What?"), max_tokens=60, frequency_penalty=2)) > 0.15


def test_a_tower_that_passed_its_check_before_is_refused_if_the_files_change_while_it_is_read(
    folder_of, tmp_path, monkeypatch
):
    folder = shutil.copytree(folder_of("idefics3"), tmp_path / "model")
    model = load(folder)
    read = FusedTower.__init__

    def read_while_saving(tower, plan):
        read(tower, plan)
        seeing.save(folder, "idefics3")

    monkeypatch.setattr(FusedTower, "__init__", read_while_saving)
    monkeypatch.setattr(type(model.plan.cache), "recall", lambda *_: True)
    with pytest.raises(ModelUnavailable, match="have changed since it was loaded"):
        model.inputs.prepare(request(shows(picture(1))))


def test_a_model_that_has_seen_and_guessed_frees_its_runner_without_the_collector(folder_of, three_guesses):
    model = with_copy(load(folder_of("qwen3_5"), max_image_tokens=70))
    run(model, request(shows(picture(1)), max_tokens=12))
    parts = [weakref.ref(part) for part in (model.selected.runner, model.base.draft_copy.guesser, model.base.tower)]
    gc.disable()
    try:
        del model
        assert [part() for part in parts] == [None, None, None]
    finally:
        gc.enable()
