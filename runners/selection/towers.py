"""Loads a model's tower when the first picture comes, and checks it against transformers on a picture of its own."""

import threading
from typing import TYPE_CHECKING, Any

import numpy as np

from kobento.runners.base import UnsuitableRunner
from kobento.runners.cpu.tower import FusedTower
from kobento.runners.files.versions import FilesChanged
from kobento.runners.loading.plan import QUANTISED, LoadPlan
from kobento.runners.native.target import HOST_NAME, INSTRUCTION_SET
from kobento.runners.picture_tiles import Floats, Tile
from kobento.runners.selection import parity
from kobento.runners.selection.findings import computed_in_child

if TYPE_CHECKING:
    from kobento.runners.vision.cutting import Cutter

_PROBE_SIZE = (70, 110)  # rows and columns of pixels


class LazyTower:
    """This stands for the tower of a base, which the models on that base share."""

    def __init__(self, plan: LoadPlan) -> None:
        self._plan = plan
        self._lock = threading.Lock()
        self._tower: FusedTower | None = None
        self._objection = ""

    def loaded(self, cutter: "Cutter") -> FusedTower:
        """Returns the tower, which the first call loads.

        Raises UnsuitableRunner if it fails its check, and FilesChanged if the files are no longer the base's version.
        """
        with self._lock:
            if not (self._tower or self._objection):
                self._load(cutter)
            if not self._tower:
                raise UnsuitableRunner(self._objection)
            return self._tower

    def _load(self, cutter: "Cutter") -> None:
        plan = self._plan
        verdict = "verdict", "tower", plan.precision, plan.dtype, HOST_NAME, INSTRUCTION_SET
        has_passed = plan.cache.recall(*verdict)
        self._require_same_files()
        try:
            tower = FusedTower(plan)
            error = 0.0 if has_passed else _error_of(tower, cutter, plan)
        finally:  # if they have changed meanwhile, neither the weights nor an error can be trusted
            self._require_same_files()
        if not error <= parity.TOLERANCES["int8" if plan.precision in QUANTISED else plan.precision]:
            self._objection = f"its tower's rows differ from transformers' by {error:.1e}"
            return
        if not has_passed:
            plan.cache.remember(*verdict)
        self._tower = tower

    def _require_same_files(self) -> None:
        if self._plan.checkpoint.files.have_changed():
            raise FilesChanged(self._plan.path)


def _error_of(tower: FusedTower, cutter: "Cutter", plan: LoadPlan) -> float:
    """Returns how far the tower's rows for the probe are from those of transformers' processor and tower."""
    from PIL import Image

    probe = Image.fromarray(_probe_pixels())
    tiles = [piece for piece in cutter.cut(probe, cutter.fewest_tokens) if isinstance(piece, Tile)]
    rows = np.concatenate([rows_of(tower, tile) for tile in tiles])
    inputs = dict(cutter.processor([probe], return_tensors="np", **cutter.options(probe, cutter.fewest_tokens)))
    arguments = plan.path.absolute(), plan.options.threads, inputs
    expected = computed_in_child(plan, "kobento.runners.selection.tower_reference:picture_rows", *arguments)
    measure = parity.relative_error if plan.precision == "float32" else parity.median_error
    return measure(rows, expected)


def rows_of(tower: FusedTower, tile: Tile, adapter: Any = None) -> Floats:
    """Computes a tile at once, on a tower that is idle."""
    tower.begin(tile, adapter)
    while tile.rows is None:
        tower.advance(tower.cost_of(tile))
    return tile.rows


def _probe_pixels() -> Any:
    """Returns blocks of random colours, which differ from each other as the parts of a real picture do."""
    height, width = _PROBE_SIZE
    colours = np.random.default_rng(0).integers(0, 256, (height // 10, width // 10, 3), np.uint8)
    return colours.repeat(10, axis=0).repeat(10, axis=1)
