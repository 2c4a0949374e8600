from kobento.runners.cuda.decoder import FusedDecoder
from kobento.runners.hf.packed import PackedModel
from tests import tiny


def torch_model(family, fused, dtype, **changes):
    if not fused:
        return PackedModel(tiny.model(family, **changes).to(dtype))
    described = tiny.checkpoint(family, **changes).description
    return FusedDecoder(described.config, described.weights, str(dtype).removeprefix("torch."))
