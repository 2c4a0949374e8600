"""Asks transformers what a load of a described model must know, in a child process, and remembers the answers.

They depend on the model's files and on no CPU. So they are found once, and a Bento can carry them.
"""

import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kobento import load_progress
from kobento.errors import ModelError
from kobento.runners.base import UnsuitableRunner
from kobento.runners.loading.plan import LoadPlan
from kobento.runners.loading.tokenizers import remember_tokenizer_class
from kobento.runners.processes import child_process
from kobento.runners.selection.faults import failed_load
from kobento.runners.selection.parity import Reference


@dataclass(frozen=True)
class Findings:
    """These are transformers' answers about one model in one dtype."""

    tokenizer_class: str | None  # the one that AutoTokenizer chooses, if transformers has it
    references: list[Reference]
    settings: frozenset[str]  # the keys of config.json that mean something to the family's class
    objection: str = ""  # why there are no references, as a clause

    def refuse_if_uncheckable(self, plan: LoadPlan) -> None:
        """Raises UnsuitableRunner without references, or for a setting that the family's reader never asked for."""
        if self.objection:
            raise UnsuitableRunner(self.objection)
        assert plan.description
        for key in sorted(plan.checkpoint.settings.keys() & self.settings):
            if not any(re.fullmatch(pattern, key) for pattern in plan.description.settings_read):
                raise UnsuitableRunner(f"the fused decoder doesn't know its setting {key}")


def findings_of(plan: LoadPlan) -> Findings:
    """Returns the findings from the cache, or else from the Bento, or else from transformers itself."""
    findings: Findings | None = plan.cache.recall("findings", plan.dtype)
    if findings is None:
        carried = plan.cache.carried(_file_name(plan))
        findings = pickle.loads(carried.read_bytes()) if carried else _ask_transformers(plan)
        plan.cache.remember("findings", plan.dtype, value=findings, lasting=not findings.objection)
    remember_tokenizer_class(plan, findings.tokenizer_class)
    return findings


def _ask_transformers(plan: LoadPlan) -> Findings:
    load_progress.begin("checking it against transformers")
    options = plan.options
    arguments = plan.path.absolute(), plan.dtype, options.trust_remote_code, options.threads
    return computed_in_child(plan, "kobento.runners.selection.reference:examine", *arguments)


def computed_in_child(plan: LoadPlan, function: str, *arguments: object) -> Any:
    """Returns what a function that runs transformers gives. It runs in a process that then ends, with its memory."""
    with child_process() as child:
        try:
            return child.call(function, *arguments)
        except (ModelError, MemoryError):
            raise
        except Exception as error:
            raise failed_load(plan, "compute transformers' logits for its check", error) from error


def write_findings(plan: LoadPlan, prepared: Path) -> None:
    """Puts the findings in a Bento's folder of prepared things."""
    findings = findings_of(plan)
    if not findings.objection:
        plan.cache.place_in(prepared, _file_name(plan)).write_bytes(pickle.dumps(findings))


def _file_name(plan: LoadPlan) -> str:
    return f"findings-{plan.dtype}.pickle"
