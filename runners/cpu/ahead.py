"""Says which kernels a model will need, before its operations are known, so that compiling can start early.

A kernel that these lists leave out is compiled when the runner asks for it.
"""

from kobento.runners.cpu.drawing import DrawTokens
from kobento.runners.cpu.operations import entry_points_of
from kobento.runners.cpu.ops.attention import Attend
from kobento.runners.cpu.ops.encoding import Encode
from kobento.runners.cpu.ops.hadamard import Hadamard
from kobento.runners.cpu.ops.kv_pages import StoreKV
from kobento.runners.cpu.ops.matmul import Embed, Matmul
from kobento.runners.cpu.ops.rowwise import Angles, Normalise, Rope, Select
from kobento.runners.cpu.ops.split_attention import AttendInStretches
from kobento.runners.cpu.packing.repack import entry_points_for, format_of
from kobento.runners.cpu.runner import kv_format_of
from kobento.runners.cpu.thread_pool import TAKE_PART
from kobento.runners.cpu.tiles.grouped import QuantiseGroups
from kobento.runners.cpu.tiles.quantising import Quantise
from kobento.runners.cpu.tiles.tile import BFLOAT16, GROUPED, INT8, tile_for
from kobento.runners.loading.plan import LoadPlan
from kobento.runners.native.draw import DRAW
from kobento.runners.native.entry_points import EntryPoint
from kobento.runners.native.logits import FORBID, RANK

_IN_MOST_MODELS = (Attend, Matmul, StoreKV, Embed, Normalise, Angles, Rope, Select, AttendInStretches, DrawTokens)
_ENCODING_INPUTS: dict[int, list[type]] = {
    BFLOAT16: [Encode],
    INT8: [Hadamard, Quantise],
    GROUPED: [QuantiseGroups],
}


def for_most_models() -> list[EntryPoint]:
    """Returns the entry points that depend on no format, and that nearly every model uses."""
    entry_points = [TAKE_PART, DRAW, RANK, FORBID]
    for kind in _IN_MOST_MODELS:
        entry_points += entry_points_of(kind)
    return entry_points


def for_formats_of(plan: LoadPlan) -> list[EntryPoint]:
    """Returns the tiles of a described model's formats, and the operations that encode their inputs."""
    entry_points = [tile_for(kv_format_of(plan))]
    for storage in dict.fromkeys(plan.storage.values()):
        entry_points += entry_points_for(storage)
        for kind in _ENCODING_INPUTS.get(format_of(storage), []):
            entry_points += entry_points_of(kind)
    return entry_points
