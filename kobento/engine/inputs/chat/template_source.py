"""Reads what a chat template's source tells about the messages that it expects."""

import re
from collections.abc import Iterable

from jinja2 import Environment, TemplateSyntaxError, nodes

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")  # transformers adds it to Jinja
_MARKUP = re.compile(r"[/<\[◁]\S{2,40}")
_THINKING = re.compile(r"[^/].*(think|thought|reason|channel)", re.IGNORECASE)
_SPLITS = ("split", "rsplit", "partition", "rpartition")


class TemplateSource:
    def __init__(self, text: str) -> None:
        tree = _parse(text)
        calls = [(call.node.attr, call) for call in tree.find_all(nodes.Call) if isinstance(call.node, nodes.Getattr)]
        selections = [node for node in tree.find_all(nodes.Filter) if node.name in ("selectattr", "rejectattr")]

        self.text = text
        self.literals = "\0".join([*_strings([tree]), *(node.data for node in tree.find_all(nodes.TemplateData))])
        # The keys that it looks up in anything.
        attributes = {node.attr for node in tree.find_all(nodes.Getattr)}
        gets = [call for method, call in calls if method == "get"]
        self.keys = attributes | _strings([*tree.find_all(nodes.Getitem), *selections, *gets])
        # The strings that it tells apart. The names of roles are among them.
        comparisons = tree.find_all((nodes.Compare, nodes.Test))
        dict_keys = [pair.key for pair in tree.find_all(nodes.Pair)]
        self.compared = _strings([*comparisons, *selections, *dict_keys])
        # The tags and switches that it knows, such as `</think>` and `/no_think`.
        self.markup = {string.strip() for string in _strings([tree]) if _MARKUP.fullmatch(string.strip())}
        # Where it may cut an answer's thinking off.
        cuts = {string.strip() for string in _strings(call for method, call in calls if method in _SPLITS)}
        self.thinking_tags = {cut for cut in cuts if len(cut) > 2} | set(filter(_THINKING.match, self.markup))


def _parse(text: str) -> nodes.Template:
    try:
        return Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION_TAG.sub("", text))
    except TemplateSyntaxError:  # rendering reports it
        return nodes.Template([])


def _strings(roots: Iterable[nodes.Node]) -> set[str]:
    """Returns the string constants in and below these nodes."""
    below = (node for root in roots for node in (root, *root.find_all(nodes.Const)))
    return {node.value for node in below if isinstance(node, nodes.Const) and isinstance(node.value, str)}
