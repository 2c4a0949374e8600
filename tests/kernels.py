"""Small kernels for the tests of compiling. A child process imports this file."""

import re

from kobento.runners.native.language import kernel


@kernel
def doubled(number: int) -> int:
    return 2 * number


def doubled_plus_one(number: int) -> int:
    return doubled(number) + 1


def allocate(count: int) -> int:
    return len([count])


def calls_left_by_numba():
    """Counts the calls of `doubled` in what numba hands over. Any optimising would have inlined it."""
    from kobento.runners.native import compiler

    return len(re.findall(r"call .*7doubled", str(compiler._lowered(doubled_plus_one))))
