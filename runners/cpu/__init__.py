"""The fused CPU decoder: a model becomes a list of operations, and threads run a step of it without the GIL.

    runner.py         the Runner that the engine calls
    builder.py        turns a ModelConfig into operations, which leave their rows in the memory of buffers.py
    forward_pass.py   runs them for a step's chunks and their adapters
    encoder_passes.py runs an encoder's, and spreads the pass over a long text across several steps
    tower.py          runs the encoder with which a model sees
    operations.py     says how an operation declares its kernel and its tasks
    program.py        lays the operations out in memory
    thread_pool.py    runs the tasks
    drawing.py        has the same threads draw a step's tokens
    ahead.py          says which kernels can be compiled before a model's operations are known
    precompile.py     compiles all of them for an image
    kv_pool.py        allocates the KV cache and the recurrent states
    adapters.py       packs a LoRA adapter
    drafting/         the 4-bit copy that guesses tokens, and the taking back of wrong guesses
    ops/              the operations, each with its kernel
    tiles/            the inner loops of matrix products, and the quantising of their inputs
    packing/          turns stored weights into the layouts that the tiles read

Every operation computes a row from its own sequence's inputs alone, in a fixed order. That is why a sequence's
logits are the same bits alone, in any batch, in any chunks and on any number of threads.
"""
