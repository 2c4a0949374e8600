"""Runs the benchmarks, as `python -m benchmarks PEERS [SECTION ...]`.

PEERS is the folder that build_peers.sh filled.
"""

import argparse
from importlib.metadata import version
from pathlib import Path

from benchmarks import (
    accuracy,
    adapters,
    batches,
    conversion,
    cores,
    drafting,
    embeddings,
    fairness,
    fallback,
    in_process,
    kernels,
    large_shapes,
    race,
    serving,
    starting,
    steps,
    tool_calls,
)
from benchmarks.models import THREADS
from kobento.runners.native.target import HOST_NAME, INSTRUCTION_SET

# Each section takes the peers' folder, and prints its own tables.
SECTIONS = {
    section.__name__: section
    for section in (
        race.smollm2,
        race.release,
        race.granite,
        race.billions,
        race.avx2,
        race.larger,
        race.hybrids,
        race.four_bits,
        race.prompts_at_4_bits,
        race.gemma_file,
        race.long_prompts,
        embeddings.embeddings,
        embeddings.encoders,
        adapters.adapters,
        serving.features,
        serving.growth,
        fairness.fairness,
        starting.start,
        starting.small_boxes,
        batches.batch,
        fallback.fallback,
        in_process.openvino,
        in_process.bandwidth,
        in_process.speculation,
        drafting.drafting,
        drafting.drafting_float32,
        drafting.drafting_billions,
        drafting.drafting_worst_cases,
        drafting.drafting_race,
        in_process.juliagpt,
        steps.steps,
        kernels.kernels,
        cores.cores,
        large_shapes.gemmas,
        accuracy.accuracy,
        accuracy.accuracy_at_4_bits,
        tool_calls.tools,
        conversion.conversion,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default, all")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - SECTIONS.keys():
        parser.error(f"there is no section {min(unknown)}")
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "numba", "bentoml"))
    print(f"{THREADS} threads of {HOST_NAME}, {INSTRUCTION_SET} kernels; {versions}")
    for name in arguments.sections or SECTIONS:
        SECTIONS[name](arguments.peers.absolute())
