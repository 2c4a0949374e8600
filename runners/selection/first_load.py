"""The slow work of a model's first load. It runs all at once in child processes, or ahead of time in a build."""

from pathlib import Path

from kobento.runners.cpu import ahead
from kobento.runners.cpu.runner import write_quantised_weights
from kobento.runners.loading.plan import LoadPlan
from kobento.runners.loading.tokenizers import is_tokenizer_class_known
from kobento.runners.native.entry_points import EntryPoint, compile_now, start_compiling
from kobento.runners.selection.findings import findings_of, write_findings


def likely_kernels(plan: LoadPlan) -> list[EntryPoint]:
    """Returns the kernels that the model is likely to need, with those that take longest to compile first."""
    if plan.device != "cpu" or not plan.description:
        return []
    return ahead.for_formats_of(plan) + ahead.for_most_models()


def begin(plan: LoadPlan) -> None:
    """Starts compiling, and returns once the model's tokenizer can be loaded without torch, if that is possible."""
    start_compiling(likely_kernels(plan))
    if plan.description and not is_tokenizer_class_known(plan):
        findings_of(plan)


def complete(plan: LoadPlan) -> None:
    """Does all of that work, and leaves the results in the cache folder for another process to load the model."""
    start_compiling(likely_kernels(plan))
    if plan.description:
        findings_of(plan)
    compile_now(likely_kernels(plan))


def write_prepared(plan: LoadPlan, prepared: Path) -> None:
    """Puts the results that hold for any CPU in a Bento's folder. An image adds the kernels."""
    if plan.description:
        write_findings(plan, prepared)
        write_quantised_weights(plan, prepared)
