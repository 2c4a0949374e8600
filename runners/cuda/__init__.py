"""The packed runner on a GPU: Triton kernels, replayed as CUDA graphs.

All of it also runs on a CPU, slowly: Triton has an interpreter, and the step that a graph captures is an
ordinary function over fixed buffers.
"""
