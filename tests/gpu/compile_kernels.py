"""Turns each kernel launch of some real steps into a compilation for a card: ARCHITECTURE DTYPE... It needs none."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kobento.runners.base import Chunk, RunnerOptions, StepLimits
from kobento.runners.cuda import cards, draw, lora
from kobento.runners.cuda.decoder import FusedDecoder
from kobento.runners.cuda.runner import CudaRunner, FusedCudaRunner
from tests.gpu.models import torch_model

CARDS = {75: cards.Card(40, 64 << 10), 86: cards.Card(72, 99 << 10), 90: cards.Card(132, 227 << 10)}  # T4, A10, H100
TYPES = {int: "i32", float: "fp32", torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16"}
TYPES |= {torch.int32: "*i32", torch.int64: "*i64"}
architecture, *dtypes = int(sys.argv[1]), *sys.argv[2:]


def compile_instead(kernel, *arguments, grid, warmup, **options):
    """As a launch does, it tells the compiler which pointers and integers are multiples of 16."""
    given = list(zip(kernel.params, arguments, strict=True))
    constants = {p.name: value for p, value in given if p.is_constexpr or value is None}
    signature = {p.name: "constexpr" if p.name in constants else TYPES[getattr(v, "dtype", type(v))] for p, v in given}
    numbers = {p.num: v.data_ptr() if torch.is_tensor(v) else v for p, v in given if p.name not in constants}
    aligned = {(index,): [["tt.divisibility", 16]] for index, n in numbers.items() if type(n) is int and n % 16 == 0}
    source = ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= CARDS[architecture].shared_bytes, (constants, compiled.metadata.shared)
    print(kernel.__name__)


triton.JITFunction.run = compile_instead
cards.card_of = lambda _: CARDS[architecture]
for dtype in (getattr(torch, name) for name in dtypes):
    gemma = [("gemma4", {"head_dim": 256, "global_head_dim": 512})] * (dtype != torch.float16)  # which it overflows
    for family, sizes in [*gemma, ("llama-biased", {"head_dim": 128}), ("gpt2", {"hidden_size": 384}), ("gpt_oss", {})]:
        model = torch_model(family, family != "gpt_oss", dtype, **sizes)
        shape = FusedCudaRunner if isinstance(model, FusedDecoder) else CudaRunner
        runner = shape(model, 64, RunnerOptions(), "cpu", StepLimits(query_group=64), graphs=False)
        for count in (3, 1):
            runner.forward([Chunk(sequence_id=0, tokens=[5] * count, start=0, blocks=[0], outputs=count)])
    lora.adapt(torch.zeros(1, 3072, dtype=dtype), torch.zeros(1, 2048, dtype=dtype), torch.zeros(1).long(), 1, 8)
draw.draw(torch.zeros(1, 262144), torch.zeros(1, len(draw.Draw._fields)))
