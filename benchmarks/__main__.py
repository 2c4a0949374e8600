"""Runs the benchmarks, as `python -m benchmarks PEERS [SECTION ...]`.

PEERS is the folder that build_peers.sh filled. A section's tables are printed, and written wherever the docs or the
README have a place for them.
"""

import argparse
import io
import os
from contextlib import redirect_stdout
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
    pictures,
    race,
    serving,
    starting,
    steps,
    tool_calls,
)
from benchmarks.models import THREADS
from benchmarks.report import write_into
from benchmarks.servers import ROOT
from kobento.runners.native.target import HOST_NAME, INSTRUCTION_SET, OVERRIDE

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
        pictures.pictures,
        pictures.pictures_in_int8,
        adapters.adapters,
        serving.features,
        serving.growth,
        fairness.fairness,
        starting.start,
        starting.release_start,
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
DEFAULT_SECTIONS = ("smollm2", "drafting", "pictures", "start", "accuracy")
PAGES = (ROOT / "docs" / "benchmarks.md", ROOT / "README.md")


def run(section: str, peers: Path) -> None:
    with redirect_stdout(io.StringIO()) as printed:
        SECTIONS[section](peers)
    text = f"{printed.getvalue()}\nMeasured on {THREADS} cores of `{HOST_NAME}`, with the `{INSTRUCTION_SET}` kernels."
    print(text, flush=True)
    if OVERRIDE not in os.environ:  # the docs have the figures of a CPU's own instructions
        for page in PAGES:
            write_into(page, section, text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("sections", nargs="*", default=DEFAULT_SECTIONS, help=f"any of {', '.join(SECTIONS)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - SECTIONS.keys():
        parser.error(f"there is no section {min(unknown)}")
    print(", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "numba", "bentoml")))
    for name in arguments.sections:
        run(name, arguments.peers.absolute())
