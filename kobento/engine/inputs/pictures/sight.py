"""A model's sight puts a conversation's pictures into its prompt, as tiles that its tower will compute."""

import hashlib
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kobento.engine import limits
from kobento.engine.abandonment import stop_if_abandoned
from kobento.engine.errors import ContextExceeded, InvalidRequest, ModelUnavailable
from kobento.engine.inputs.base import ProcessorSetup
from kobento.engine.requests import Picture
from kobento.engine.scheduling.sequences import Pictures
from kobento.errors import ModelError
from kobento.runners.base import UnsuitableRunner
from kobento.runners.files.versions import FilesChanged
from kobento.runners.picture_tiles import PlacedTile, Tile

if TYPE_CHECKING:
    from PIL.Image import Image

    from kobento.runners.cpu.adapters import PackedUpdates
    from kobento.runners.cpu.tower import FusedTower
    from kobento.runners.vision.cutting import Cutter, Piece

logger = logging.getLogger(__name__)

LOW_DETAIL_TOKENS = 70  # which is Gemma 4's smallest budget, and holds one tile of SmolVLM-256M's


class _Seen(NamedTuple):
    """This is a picture as a prompt has it."""

    tokens: list[int]
    contents: list[int]  # as in Pictures
    tiles: list[PlacedTile]  # counted from its first token

    @property
    def size(self) -> int:
        """The bytes that it holds now."""
        return sum(tile.patches.nbytes if tile.rows is None else tile.rows.nbytes for _, tile in self.tiles)


class _Loaded(NamedTuple):
    cutter: "Cutter"
    tower: "FusedTower"
    adapter: "PackedUpdates | None"


class Sight:
    """Nothing is loaded before the first picture, so a user of text alone pays nothing. Any thread may use it."""

    def __init__(self, setup: ProcessorSetup, encode: Callable[[str], list[int]]) -> None:
        """`encode` gives the ids of a text in which special tokens count."""
        assert setup.plan.description and setup.plan.description.tower
        self._setup = setup
        self._config = setup.plan.description.tower
        self.placeholder = self._config.placeholder
        self._encode = encode
        self._lock = threading.Lock()
        self._loaded: _Loaded | None = None
        self._seen: OrderedDict[bytes, _Seen] = OrderedDict()  # the least recently used is first

    def show(self, prompt: list[int], pictures: list[Picture], salt: str | None) -> tuple[list[int], Pictures]:
        """Returns the prompt with each placeholder replaced by the tokens of its picture, and where their tiles lie."""
        from kobento.engine.inputs.pictures.decoding import PictureFile  # it needs Pillow

        limits.check("messages", len(pictures), limits.PICTURES, "pictures")
        files = [PictureFile(picture, number) for number, picture in enumerate(pictures, start=1)]
        limits.check("messages", sum(file.pixels for file in files), limits.ALL_PIXELS, "pixels in its pictures")
        loaded = self._load()
        waiting = zip(pictures, files, strict=True)
        tokens: list[int] = []
        contents: list[int] = []
        tiles: list[PlacedTile] = []
        for token in prompt:
            if token != self.placeholder:
                tokens.append(token)
                contents.append(token)
                continue
            stop_if_abandoned()
            self._check_room(tiles)
            picture, file = next(waiting)
            seen = self._see(file.decode(), self._budget(picture, loaded.cutter), salt, loaded.cutter)
            tiles += [PlacedTile(len(tokens) + start, tile) for start, tile in seen.tiles]
            tokens += seen.tokens
            contents += seen.contents
        return tokens, Pictures(tiles, contents, self._config.filler, loaded.tower, loaded.adapter)

    def _check_room(self, tiles: list[PlacedTile]) -> None:
        """Raises ContextExceeded if the pictures so far have filled the context, so that no more are decoded."""
        if sum(tile.tokens for _, tile in tiles) > self._setup.context:
            raise ContextExceeded(
                f"This model's maximum context length is {self._setup.context} tokens, and the pictures alone have "
                'more. Send fewer, or give them `detail: "low"`.',
                "messages",
            )

    def _budget(self, picture: Picture, cutter: "Cutter") -> int:
        """Returns the most tokens that the picture may have."""
        most = self._setup.spec.max_image_tokens
        if most < cutter.fewest_tokens:
            raise InvalidRequest(
                f"A picture takes at least {cutter.fewest_tokens} tokens of this model, and its max_image_tokens is "
                f"{most}. Raise that in the settings.",
                "messages",
            )
        return min(most, max(LOW_DETAIL_TOKENS, cutter.fewest_tokens)) if picture.low_detail else most

    def _see(self, image: "Image", budget: int, salt: str | None, cutter: "Cutter") -> _Seen:
        """Returns the picture as it was seen before, or else cuts it anew. Only requests with one salt share it."""
        key = hashlib.sha256(repr((image.size, budget, salt, self._setup.image_processor)).encode())
        key.update(image.tobytes())
        digest = key.digest()
        with self._lock:
            seen = self._seen.get(digest)
        seen = seen or self._laid_out(cutter.cut(image, budget), digest)
        with self._lock:
            seen = self._seen.setdefault(digest, seen)
            self._seen.move_to_end(digest)
            size = sum(each.size for each in self._seen.values())
            while size > limits.SEEN_PICTURE_BYTES:
                size -= self._seen.popitem(last=False)[1].size
        return seen

    def _laid_out(self, pieces: "list[Piece]", digest: bytes) -> _Seen:
        tokens: list[int] = []
        tiles = []
        for piece in pieces:
            if isinstance(piece, Tile):
                tiles.append(PlacedTile(len(tokens), piece))
                tokens += [self.placeholder] * piece.tokens
            else:
                tokens += self._encode(piece) if isinstance(piece, str) else [piece]
        # The prefix cache knows each placeholder by a number from the picture's hash. The sign bit is set, so that the
        # number is no token's id.
        names = np.frombuffer(hashlib.shake_256(digest).digest(8 * len(tokens)), np.int64) | np.iinfo(np.int64).min
        contents = np.where(np.equal(tokens, self.placeholder), names, tokens).tolist()
        return _Seen(tokens, contents, tiles)

    def _load(self) -> _Loaded:
        """Returns the cutter and the tower, and loads them the first time."""
        from kobento.runners.vision.cutting import CUTTERS  # it imports transformers' image processors, and so torch

        setup = self._setup
        assert setup.tower
        if self._loaded:
            return self._loaded
        try:
            cutter = CUTTERS[setup.plan.checkpoint.model_type](self._config, setup.image_processor)
            tower = setup.tower.loaded(cutter)
        except FilesChanged:
            raise ModelUnavailable(
                f"The files of {setup.spec.name!r} have changed since it was loaded, so the part that sees can't be "
                "read. Reload the model.",
                "model",
            ) from None
        except UnsuitableRunner as reason:
            raise InvalidRequest(
                f"The model {setup.spec.name!r} can't see pictures, as {reason}.", "messages"
            ) from None
        except (ModelError, OSError) as error:
            logger.error("The tower of %s can't be loaded. %s", setup.spec.name, error)
            message = f"The part of {setup.spec.name!r} that sees can't be loaded. The server's log says why."
            raise ModelUnavailable(message, "model") from None
        self._loaded = _Loaded(cutter, tower, tower.attach(setup.tower_updates))
        return self._loaded
