"""Chooses the instruction set for which the kernels are compiled."""

import os

from llvmlite import binding

from kobento.operating_system import arm_features, ask_for_amx
from kobento.runners.native.instruction_sets import ARM, INSTRUCTION_SETS, best_for

# It names the set to use in place of the best one that this CPU has. A set that the CPU lacks can still be compiled.
OVERRIDE = "_KOBENTO_INSTRUCTION_SET"

_host_architecture, _, _system = binding.get_process_triple().partition("-")
HOST_ARCHITECTURE: str = ARM if _host_architecture == "arm64" else _host_architecture  # Apple says arm64
HOST_NAME: str = binding.get_host_cpu_name()


def _host_features() -> frozenset[str]:
    """Returns the features of this CPU that this process may use."""
    if HOST_ARCHITECTURE == ARM:  # LLVM doesn't report its dot instructions
        return frozenset({"neon", *arm_features()})
    features = {name for name, is_there in binding.get_host_cpu_features().items() if is_there}
    if "amx-tile" in features and not ask_for_amx():
        features.remove("amx-tile")
    return frozenset(features)


HOST_FEATURES = _host_features()

INSTRUCTION_SET = os.environ.get(OVERRIDE) or best_for(HOST_FEATURES)
_chosen = INSTRUCTION_SETS[INSTRUCTION_SET]
ARCHITECTURE = _chosen.architecture or HOST_ARCHITECTURE
TRIPLE = f"{ARCHITECTURE}-{_system}"
LEVEL = _chosen.level
FEATURES = _chosen.features
VECTORS = _chosen.vectors
DOTS = _chosen.dots
