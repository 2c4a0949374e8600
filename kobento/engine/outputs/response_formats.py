"""How models set off their thinking and their tool calls, in the form that transformers' response parser takes."""

from typing import Any

Format = dict[str, Any]


def _between(opening: str, closing: str) -> dict[str, Any]:
    return {"open": opening, "close": closing, "content": "text"}


def _named_calls(opening: str, closing: str, content: str, **syntax: Any) -> dict[str, Any]:
    """The opening pattern holds the function's name, and the content its arguments."""
    region = {"open_pattern": opening, "close_pattern": closing, "repeats": True}
    return region | {
        "content": content,
        "content_args": syntax,
        "transform": {"name": "{name}", "arguments": "{content}"},
    }


def _chatml(calls: dict[str, Any]) -> Format:
    """The whitespace before a marker is layout, so the patterns take it along."""
    answer = {"close_pattern": r"\s*<\|(?:im_end|endoftext|eot_id)\|>", "content": "text"}
    fields = {"reasoning_content": _between("<think>", "</think>"), "tool_calls": calls, "content": answer}
    return {"start_anchor": "<|im_start|>assistant\n", "fields": fields}


_JSON_CALLS = _chatml({"open_pattern": r"\s*<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"})
_XML_CALLS = _chatml(
    _named_calls(
        r"\s*<tool_call>\s*<function=(?P<name>[^\n>]+)>",
        r"</function>\s*</tool_call>",
        "xml-inline",
        tag_pattern=r"<parameter=(?P<key>[^\n>]+)>\s*(?P<value>.*?)\s*</parameter>",
    )
)
_GEMMA4: Format = {
    "start_anchor": ["<|turn>model\n", "<tool_response|>"],
    "fields": {
        "reasoning_content": _between("<|channel>thought\n", "<channel|>"),
        "tool_calls": _named_calls(
            r"<\|tool_call>call:(?P<name>\w+)",
            r"<tool_call\|>",
            "json",
            unquoted_keys=True,
            string_delims=[['<|"|>'] * 2],
        ),
        "content": {"close": ["<turn|>", "<|tool_response>", "<eos>"], "content": "text"},
    },
}
_BY_MARKER = {"<|channel>": _GEMMA4, "<function=": _XML_CALLS, "<tool_call>": _JSON_CALLS, "<think>": _JSON_CALLS}


def response_template(tokenizer: Any, chat_template: str, answer_starts: list[str]) -> Format | None:
    """The model's own, or else the one whose markers are in its chat template."""
    if tokenizer.response_template:
        return dict(tokenizer.response_template)
    found = next((format for marker, format in _BY_MARKER.items() if marker in chat_template), None)
    anchors = sorted({start.partition("<think>")[0] for start in answer_starts} - {""})
    return found | {"start_anchor": anchors} if found and found is not _GEMMA4 and anchors else found
