"""This module makes a checkup's findings on the chat template."""

from collections.abc import Iterator

from kobento.check.findings import Finding
from kobento.engine.errors import InvalidRequest
from kobento.engine.inputs.chat.prompts import ChatPrompter
from kobento.engine.inputs.chat.templates import DIALOGUE, INSTRUCTED, QUESTION, ChatTemplate
from kobento.engine.models.model import Model
from kobento.engine.requests import Message, Request, Tools

_LONG_QUESTION = [{"role": "user", "content": "\n\n".join(f"This is paragraph {i} of many." for i in range(300))}]
_LONG_DIALOGUE = [*(DIALOGUE[:2] * 20), *QUESTION]
_CALL = {"id": "checkcall", "type": "function", "function": {"name": "capital", "arguments": {"country": "France"}}}
_TOOL_ROUND: list[Message] = [
    *QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "Paris", "tool_call_id": _CALL["id"]},
]
_TOOLS = Tools([{"name": "capital", "description": "Finds one.", "parameters": {"type": "object", "properties": {}}}])


def template_findings(model: Model, prompter: ChatPrompter) -> Iterator[Finding]:
    if not prompter.templates:
        yield Finding("chat template", "warning", "There is no chat template, so chats use the `Human:` format.")
        return
    if cause := _refusal(prompter, Request(QUESTION)):
        yield Finding("chat template", "problem", f"Even a single user message is refused. {cause}")
        return
    turns = _turns(prompter)
    yield turns
    if turns.status != "problem":
        yield _message_shape(prompter.templates[0])
        yield _tools(prompter)
    yield _turn_end(model, prompter)
    yield _bos(model, prompter)


def _refusal(prompter: ChatPrompter, request: Request) -> str | None:
    """Returns why the prompter refuses a request, or None if it takes it."""
    try:
        prompter.encode(request)
    except InvalidRequest as error:
        return str(error)
    return None


def _turns(prompter: ChatPrompter) -> Finding:
    """Returns a finding on whether the template takes several turns, long ones and a system message."""
    chats = {"a second turn": DIALOGUE, "many turns": _LONG_DIALOGUE, "a long message": _LONG_QUESTION}
    for what, messages in chats.items():
        if cause := _refusal(prompter, Request(messages)):
            return Finding("chat template", "problem", f"A chat with {what} is refused. {cause}")
    if not prompter.templates[0].takes(INSTRUCTED):
        message = "The chat template refuses or drops a system message, so that text goes into the first user turn."
        return Finding("chat template", "warning", message)
    return Finding("chat template", "ok", "It takes system, user and assistant turns.")


def _message_shape(template: ChatTemplate) -> Finding:
    """Returns a finding on whether the template reads messages in OpenAI's shape."""
    if template.sample(DIALOGUE) == template.sample([turn | {"role": "user"} for turn in DIALOGUE]):
        message = "The template writes the user's and the assistant's turns alike. Does it know them by other names?"
        return Finding("message shape", "warning", message)
    if differences := template.message_format.differences():
        message = f"The template reads {', '.join(differences)}. Kobento gives it that, but other servers may not."
        return Finding("message shape", "warning", message)
    return Finding("message shape", "ok", "The template reads OpenAI's messages.")


def _tools(prompter: ChatPrompter) -> Finding:
    """Returns a finding on whether the template takes tools, calls and their results."""
    template = prompter.templates[-1]
    subject = "The `tool_use` template" if template.is_for_tools else "The template"
    if cause := _refusal(prompter, Request(_TOOL_ROUND, tools=_TOOLS)):
        return Finding("tools", "problem", f"A chat with a tool call and its result is refused. {cause}")
    if not template.has_own_tools:
        return Finding("tools", "ok", f"{subject} has no call format that Kobento parses, so Kobento's is used.")
    if not (template.writes_calls and template.takes(_TOOL_ROUND)):
        message = f"{subject} leaves out earlier calls or their results, so Kobento writes them into the turns' text."
        return Finding("tools", "warning", message)
    return Finding("tools", "ok", f"{subject} takes tools, calls and their results.")


def _turn_end(model: Model, prompter: ChatPrompter) -> Finding:
    """Returns a finding on whether the model's configs list the token with which the template ends a turn."""
    turn_end = prompter.turn_end_id()
    listed = model.inputs.listed_end_ids
    if turn_end is not None and turn_end not in listed:
        token = model.inputs.tokenizer.convert_ids_to_tokens(turn_end)
        return Finding(
            "turn end",
            "problem",
            f"The template ends a turn with {token} (id {turn_end}), which no config lists. Kobento stops there, "
            "but other tools won't: add it to eos_token_id in generation_config.json.",
        )
    if not listed:
        return Finding("turn end", "problem", "No file lists a turn-end token, so every answer runs to its limit.")
    return Finding("turn end", "ok", f"Answers end at the ids {sorted(listed)}.")


def _bos(model: Model, prompter: ChatPrompter) -> Finding:
    """Returns a finding on whether the template and the tokenizer add one BOS between them."""
    bos = model.inputs.tokenizer.bos_token_id
    start = prompter.encode_text(prompter.templates[0].prompt(QUESTION), add_special_tokens=False)[:2]
    if start == [bos, bos]:
        return Finding(
            "BOS", "problem", "The chat template writes a doubled BOS. Kobento sends one; was it trained on two?"
        )
    if prompter.bos and start[0] != bos:
        message = (
            "BOS is missing from the chat template, though the tokenizer adds one. Kobento sends one; did training?"
        )
        return Finding("BOS", "problem", message)
    if prompter.bos:
        message = (
            "Both the template and the tokenizer add BOS. Kobento sends one. Training saw it doubled if it "
            "tokenised the template's text without add_special_tokens=False."
        )
        return Finding("BOS", "warning", message)
    if model.plan.checkpoint.model_type.startswith("gemma") and start[0] != bos:
        return Finding("BOS", "problem", "BOS is missing: Gemma needs one, and neither template nor tokenizer adds it.")
    return Finding("BOS", "ok", "The template and the tokenizer agree.")
