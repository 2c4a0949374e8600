"""The small language that the kernels are written in: numba, plus SIMD vectors, pointers and structs."""
