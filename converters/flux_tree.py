"""This module finds the GPT in a Flux checkpoint, and its fields, and says which one is missing or misshapen."""

import math

from kobento.converters.conversion import Report
from kobento.converters.jld2 import Node
from kobento.errors import ModelError

MAX_PARAMETERS = 2_000_000_000
MAX_DIMENSION = 1 << 20
SEARCH_DEPTH = 3


def find_model(root: Node, key: str | None, report: Report) -> Node:
    """Returns the shallowest node, under `key` if that is given, that has a token embedding.

    An optimiser's state has the model's field names too, but no array in place of a weight.
    """
    unreadable: list[Exception] = []

    def is_gpt(node: Node, in_dicts: bool) -> bool:
        """Whether the node has a token embedding. With `in_dicts` only Dicts count, and otherwise only the rest."""
        try:
            weight = node.find("wte.weight") if node.is_dict == in_dicts else None
        except (TypeError, ModelError) as error:  # an entry beside the model may be of any type and size
            unreadable.append(error)
            return False
        return bool(weight and weight.shape is not None)

    start = (root.children.get(key) or root.find(key)) if key else root
    level = [start] if start else []
    for _ in range(SEARCH_DEPTH + 1):
        found = [node for node in level if is_gpt(node, in_dicts=False)]
        if not found:  # Dicts come second, since they are slow to read and seldom the model
            found = [node for node in level if is_gpt(node, in_dicts=True)]
        if found:
            chosen = next((node for node in found if str(node) == "model_state"), found[0])
            if others := ", ".join(str(node) for node in found if node is not chosen):
                if str(chosen) != "model_state":
                    raise ModelError(f"The file holds several models: {chosen}, {others}. Choose one with --key.")
                report.notes.append(f"Took model_state. The file also holds {others}; --key chooses another.")
            return chosen
        if unreadable:
            raise unreadable[0]
        parents = level
        level = []
        for parent in parents:
            if not parent.is_list:
                level.extend(parent.children.values())
    where = f"under {key}" if key else "in this checkpoint"
    raise ModelError(
        f"There is no GPT {where}: nothing has a token embedding `wte`. "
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
    """Returns the node's shape, or raises ModelError if it is not the expected one. None stands for any size."""
    shape = node.shape or ()
    fits = len(shape) == len(expected) and all(
        size != 0 and expected_size in (None, size) for size, expected_size in zip(shape, expected, strict=True)
    )
    if not fits:
        wanted = " x ".join(str(size or "n") for size in reversed(expected))
        found = " x ".join(map(str, reversed(shape))) or "no array"
        raise ModelError(f"The tensor {node} is {found}, but the model's other tensors need {wanted}.")
    return shape


def check_sizes(model: Node) -> None:
    """Raises ModelError if an array, or all of them together, declare a size past the limits."""
    shapes = {node: node.shape or () for node in model.arrays()}
    for node, shape in shapes.items():
        if max(shape) > MAX_DIMENSION:
            raise ModelError(
                f"The tensor {node} declares the shape {shape}, past the limit of {MAX_DIMENSION:,} a side."
            )
    total = sum(map(math.prod, shapes.values()))
    if total > MAX_PARAMETERS:
        raise ModelError(f"The checkpoint declares {total:,} parameters, past the limit of {MAX_PARAMETERS:,}.")
