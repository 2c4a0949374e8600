"""Sizes a picture with transformers' own Pillow class for its family, and cuts it into tiles.

The pixels stay bytes until a tower takes them, which is a quarter of the memory.
"""

import copy
import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import transformers
from numpy.typing import NDArray
from PIL import Image, ImageOps

from kobento.runners.base import UnsuitableRunner
from kobento.runners.hf.tokenizer import loading
from kobento.runners.picture_tiles import Scaling, Tile
from kobento.runners.vision.towers import LARGEST_GEMMA4_BUDGET, TowerConfig

# In a prompt, a picture becomes a list of pieces. Each is text with special tokens, a token's id, or a tile.
Piece = str | int | Tile

_AS_BYTES = {"do_rescale": False, "do_normalize": False, "return_tensors": None}


class Cutter(ABC):
    """A cutter turns an RGB picture into the pieces that stand for it in a prompt."""

    PROCESSOR: ClassVar[str]  # the name of transformers' class

    def __init__(self, tower: TowerConfig, settings: dict[str, Any]) -> None:
        """`settings` are those of the model's image processor."""
        self._tower = tower
        self._merge = tower.connector.merge
        self._patch = tower.patch_size
        with loading("image processor"):
            self.processor = getattr(transformers, self.PROCESSOR).from_dict(copy.deepcopy(settings))

    @property
    @abstractmethod
    def fewest_tokens(self) -> int:
        """The smallest budget that a picture can be fitted to."""

    @abstractmethod
    def options(self, picture: Image.Image, budget: int) -> dict[str, Any]:
        """Returns the options with which the processor gives the picture at most `budget` tokens."""

    @abstractmethod
    def cut(self, picture: Image.Image, budget: int) -> list[Piece]:
        """Returns the pieces for a picture. Their tiles have at most `budget` tokens in all."""

    def _processed(self, picture: Image.Image, budget: int, **others: Any) -> Any:
        options = self.options(picture, budget) | _AS_BYTES | others
        return self.processor([picture], **options)

    def _scaling(self, channels: NDArray[np.int64]) -> Scaling:
        """Returns the processor's rescaling and normalising, given the channel of each value of a patch."""
        processor = self.processor
        factor = processor.rescale_factor if processor.do_rescale else 1
        mean = np.broadcast_to(processor.image_mean if processor.do_normalize else 0, 3)[channels]
        deviation = np.broadcast_to(processor.image_std if processor.do_normalize else 1, 3)[channels]
        return Scaling((factor / deviation).astype(np.float32), (-mean / deviation).astype(np.float32))

    def _require_same_sizes(self, **towers_sizes: int) -> None:
        for name, size in towers_sizes.items():
            if getattr(self.processor, name) != size:
                raise UnsuitableRunner(f"the {name} of its image processor is not its tower's")


class Idefics3Cutter(Cutter):
    """A picture becomes a grid of square tiles, and one more that shows all of it."""

    PROCESSOR = "Idefics3ImageProcessorPil"
    _MOST_ON_A_SIDE = 6  # tiles; the tokenizer has names for no more

    def __init__(self, tower: TowerConfig, settings: dict[str, Any]) -> None:
        super().__init__(tower, settings)
        self._side = math.isqrt(tower.encoder.context) // self._merge  # in tokens
        self._pixels = self._side * self._merge * self._patch
        if self.processor.max_image_size["longest_edge"] != self._pixels:
            raise UnsuitableRunner("the tiles of its image processor are not of its tower's size")

    @property
    def fewest_tokens(self) -> int:
        return self._side**2

    def options(self, picture: Image.Image, budget: int) -> dict[str, Any]:
        """Returns the processor's own size or, if that is too dear, the largest whole number of tiles that is not."""
        longest = min(self.processor.size["longest_edge"], self._MOST_ON_A_SIDE * self._pixels)
        splits = self.processor.do_image_splitting
        while splits and longest > self._pixels and self._tile_count(picture, longest) * self.fewest_tokens > budget:
            longest = (longest - 1) // self._pixels * self._pixels
        return {"do_resize": True, "size": {"longest_edge": longest}}

    def _tile_count(self, picture: Image.Image, longest: int) -> int:
        options = {"size": {"longest_edge": longest}}
        return self.processor.get_number_of_image_patches(picture.height, picture.width, options)[0]

    def cut(self, picture: Image.Image, budget: int) -> list[Piece]:
        processed = self._processed(picture, budget, do_pad=False, return_row_col_info=True)
        scaling = self._scaling(np.arange(3).repeat(self._patch**2))
        tiles = (
            Tile(self._side, self._side, self._patches(pixels), scaling) for pixels in processed["pixel_values"][0]
        )
        rows = processed["rows"][0][0]
        columns = processed["cols"][0][0]
        pieces: list[Piece] = []
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                pieces += [f"<fake_token_around_image><row_{row}_col_{column}>", next(tiles)]
            pieces.append("\n\n" if row == rows else "\n")
        return [*pieces, "<fake_token_around_image><global-img>", next(tiles), "<fake_token_around_image>"]

    def _patches(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Returns the patches of [channel, y, x] pixels."""
        side = self._side, self._merge, self._patch
        grid = pixels.reshape(3, *side, *side)  # y and x are each cut into [token, patch in it, pixel in that]
        by_patch = grid.transpose(1, 4, 2, 5, 0, 3, 6)  # [token y, token x, patch y, patch x, channel, y, x]
        return by_patch.reshape(-1, 3 * self._patch**2)


class SmolVLMCutter(Idefics3Cutter):
    PROCESSOR = "SmolVLMImageProcessorPil"


class Gemma4Cutter(Cutter):
    """A picture is scaled up or down to one of a few budgets, and is one tile."""

    PROCESSOR = "Gemma4ImageProcessorPil"
    _BUDGETS = (70, 140, 280, 560, LARGEST_GEMMA4_BUDGET)

    def __init__(self, tower: TowerConfig, settings: dict[str, Any]) -> None:
        super().__init__(tower, settings)
        self._require_same_sizes(patch_size=self._patch, pooling_kernel_size=self._merge)

    @property
    def fewest_tokens(self) -> int:
        return self._BUDGETS[0]

    def options(self, picture: Image.Image, budget: int) -> dict[str, Any]:
        return {"do_resize": True, "max_soft_tokens": max(each for each in self._BUDGETS if each <= budget)}

    def cut(self, picture: Image.Image, budget: int) -> list[Piece]:
        processed = self._processed(picture, budget)
        columns, rows = processed["image_position_ids"][0].max(axis=0) + 1  # of patches, which are in reading order
        height, width = int(rows) // self._merge, int(columns) // self._merge
        grid = processed["pixel_values"][0][: rows * columns].reshape(height, self._merge, width, self._merge, -1)
        patches = grid.transpose(0, 2, 1, 3, 4).reshape(rows * columns, -1)
        factors, shifts = self._scaling(np.tile(np.arange(3), self._patch**2))
        from_minus_one_to_one = Scaling(2 * factors, 2 * shifts - 1)
        begin, end = self._tower.frame
        return [begin, Tile(height, width, patches, from_minus_one_to_one), end]


class QwenCutter(Cutter):
    """A picture keeps its size, within a range of pixels, and is one tile."""

    PROCESSOR = "Qwen2VLImageProcessorPil"
    _NARROWEST = 200  # the largest ratio of the sides that the processor takes

    def __init__(self, tower: TowerConfig, settings: dict[str, Any]) -> None:
        super().__init__(tower, settings)
        self._frames = tower.encoder.embedding.table.shape[1] // (3 * self._patch**2)
        self._require_same_sizes(patch_size=self._patch, merge_size=self._merge, temporal_patch_size=self._frames)

    @property
    def fewest_tokens(self) -> int:
        return 16

    def options(self, picture: Image.Image, budget: int) -> dict[str, Any]:
        """Returns the processor's range of pixels, lowered to fit the budget.

        A small picture's sides are rounded up, so the fewest pixels must be well below the budget.
        """
        most = budget * (self._merge * self._patch) ** 2
        size = self.processor.size
        in_pixels = {
            "shortest_edge": min(size["shortest_edge"], most // 4),
            "longest_edge": min(size["longest_edge"], most),
        }
        return {"do_resize": True, "size": in_pixels}

    def cut(self, picture: Image.Image, budget: int) -> list[Piece]:
        shortest = math.ceil(max(picture.size) / min(budget, self._NARROWEST))
        if min(picture.size) < shortest:  # even one row of tokens would be too many, so it gets a white margin
            picture = ImageOps.pad(
                picture, (max(picture.width, shortest), max(picture.height, shortest)), color="white"
            )
        processed = self._processed(picture, budget)
        _, height, width = (processed["image_grid_thw"][0] // self._merge).tolist()
        scaling = self._scaling(np.arange(3).repeat(self._frames * self._patch**2))
        return [Tile(height, width, processed["pixel_values"].astype(np.uint8), scaling)]


# By the model_type of the whole model.
CUTTERS: dict[str, type[Cutter]] = {
    "gemma4": Gemma4Cutter,
    "idefics3": Idefics3Cutter,
    "qwen3_5": QwenCutter,
    "qwen3_5_moe": QwenCutter,
    "smolvlm": SmolVLMCutter,
}
