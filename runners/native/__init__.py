"""The small language that the kernels are written in, and the way from it to machine code.

language.py       marks a function as a kernel, a macro or a primitive
memory.py, simd.py, narrow.py, neon.py, amx.py, threads.py
                  add pointers, structs, vectors and atomics to the Python that numba takes
instruction_sets.py
                  is the table of what each kind of CPU offers
target.py         chooses one of them
entry_points.py   has each entry point compiled, and links it into this process
compiler.py       does that compiling, in a child process
code_cache.py     keeps the results
draw.py, logits.py
                  are the sampler's kernels
"""
