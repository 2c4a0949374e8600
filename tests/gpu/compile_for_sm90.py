"""Turns each kernel launch of some real steps into a compilation for an H100. It needs no card."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kobento.runners.base import Chunk, RunnerOptions
from kobento.runners.cuda.runner import CudaRunner
from tests.gpu.models import torch_model

POINTERS = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.int64: "*i64"}
SHARED_MEMORY = 227 * 1024


def compile_instead(kernel, *arguments, **_):
    constants = {p.name: value for p, value in zip(kernel.params, arguments, strict=True) if p.is_constexpr}
    signature = {
        p.name: "constexpr"
        if p.is_constexpr
        else POINTERS[v.dtype]
        if torch.is_tensor(v)
        else {int: "i32", float: "fp32"}[type(v)]
        for p, v in zip(kernel.params, arguments, strict=True)
    }
    compiled = triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", 90, 32))
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= SHARED_MEMORY
    print(kernel.__name__)


triton.JITFunction.run = compile_instead
for family, dtype, fused, sizes in (
    ("gemma4", torch.bfloat16, True, {"head_dim": 256, "global_head_dim": 512}),
    ("gemma2", torch.bfloat16, True, {"head_dim": 64}),
    ("llama-biased", torch.bfloat16, True, {"head_dim": 64}),
    ("phi4-mini", torch.bfloat16, True, {}),
    ("olmo2", torch.bfloat16, True, {}),
    ("gpt2", torch.float32, True, {}),
    ("gpt_oss", torch.bfloat16, False, {}),
):
    runner = CudaRunner(torch_model(family, fused, dtype, **sizes), 64, RunnerOptions(), "cpu", graphs=False)
    runner.forward([Chunk(0, [5] * 3, 0, [0], 1)])
