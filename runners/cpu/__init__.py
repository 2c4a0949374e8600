"""The fused CPU decoder: a model becomes a list of operations, and threads run a step of it without the GIL.

builder.py turns a ModelConfig into operations, repack.py packs their weights, and thread_pool.py runs them. The
operations are in matmul.py, attention.py, recurrence.py, experts.py, activations.py and rowwise.py; encoding.py,
hadamard.py and quantising.py prepare a matmul's inputs.

Every operation computes a row from its own sequence's inputs alone, in a fixed order. That is why a sequence's
logits are the same bits alone, in any batch, in any chunks and on any number of threads.
"""
