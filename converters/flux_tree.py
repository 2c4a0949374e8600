"""Finds the GPT in a Flux checkpoint, and its fields, and says what is wrong where one is missing or misshapen."""

import math

from kobento.converters.conversion import Report
from kobento.converters.jld2 import Node
from kobento.errors import ModelError

MAX_PARAMETERS = 2_000_000_000
MAX_DIMENSION = 1 << 20
SEARCH_DEPTH = 3


def find_model(root: Node, key: str | None, report: Report) -> Node:
    """An optimiser's state has the model's field names too, but no array in place of a weight."""
    unreadable: list[Exception] = []

    def is_gpt(node: Node, in_dicts: bool) -> bool:
        try:
            weight = node.find("wte.weight") if node.is_dict == in_dicts else None
        except (TypeError, ModelError) as error:  # an entry beside the model may be of any type and size
            unreadable.append(error)
            return False
        return bool(weight and weight.shape is not None)

    level = list(filter(None, [root.children.get(key) or root.find(key)])) if key else [root]
    for _ in range(SEARCH_DEPTH + 1):
        structs = [node for node in level if is_gpt(node, in_dicts=False)]  # a Dict is slow to read, and seldom it
        if found := structs or [node for node in level if is_gpt(node, in_dicts=True)]:
            chosen = next((node for node in found if str(node) == "model_state"), found[0])
            if others := ", ".join(str(node) for node in found if node is not chosen):
                if str(chosen) != "model_state":
                    raise ModelError(f"The file holds several models: {chosen}, {others}. Choose one with --key.")
                report.notes.append(f"Took model_state. The file also holds {others}; --key chooses another.")
            return chosen
        if unreadable:
            raise unreadable[0]
        level = [child for node in level if not node.is_list for child in node.children.values()]
    raise ModelError(
        f"There is no GPT {f'under {key}' if key else 'in this checkpoint'}: nothing has a token embedding `wte`. "
        f"Kobento imports JuliaGPT models, and the file's entries are: {', '.join(root.children)[:200]}."
    )


def required(parent: Node, path: str) -> Node:
    if (node := parent.find(path)) is None:
        raise ModelError(f"{parent}.{path} is missing, so this is not a GPT that Kobento knows. See docs/models.md.")
    return node


def has_array(parent: Node, path: str) -> bool:
    node = parent.find(path)
    return node is not None and node.shape is not None


def number_at(parent: Node, path: str) -> float:
    if (number := required(parent, path).number) is None:
        raise ModelError(f"{parent}.{path} is not a number, so this is not a GPT that Kobento knows.")
    return number


def checked_shape(node: Node, *expected: int | None) -> tuple[int, ...]:
    """None stands for any size."""
    shape = node.shape or ()
    if len(shape) != len(expected) or any(not n or e not in (None, n) for n, e in zip(shape, expected, strict=True)):
        wanted = " x ".join(str(size or "n") for size in reversed(expected))
        found = " x ".join(map(str, reversed(shape))) or "no array"
        raise ModelError(f"The tensor {node} is {found}, but the model's other tensors need {wanted}.")
    return shape


def check_sizes(model: Node) -> None:
    shapes = {node: node.shape or () for node in model.arrays()}
    for node, shape in shapes.items():
        if max(shape) > MAX_DIMENSION:
            raise ModelError(
                f"The tensor {node} declares the shape {shape}, past the limit of {MAX_DIMENSION:,} a side."
            )
    if (total := sum(map(math.prod, shapes.values()))) > MAX_PARAMETERS:
        raise ModelError(f"The checkpoint declares {total:,} parameters, past the limit of {MAX_PARAMETERS:,}.")
