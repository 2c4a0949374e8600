"""What `kobento check` says about a chat template."""

import pytest

from kobento.check.template_findings import template_findings
from tests import tiny
from tests.engine.test_templates import LAST_ONLY, NAMED, SHAPES, SHAREGPT, calling, speakers, writing
from tests.support import load


def findings(template, folder):
    model = load(tiny.save(folder, words=tiny.tokenizer(template)))
    return [finding for finding in template_findings(model, model.inputs.prompter) if finding.status != "ok"]


@pytest.mark.parametrize("template", [tiny.TEMPLATE, calling("{{ c.function | tojson }}")])
def test_a_sound_template_has_none(template, tmp_path):
    assert findings(template, tmp_path) == []


@pytest.mark.parametrize(
    ("template", "check", "status", "words"),
    [
        (
            writing("m.body"),
            "chat template",
            "problem",
            "single user message is refused. The model's chat template leaves",
        ),
        ("{{ 1 / 0 }}", "chat template", "problem", "division by zero"),
        (LAST_ONLY, "chat template", "problem", "a second turn is refused"),
        (writing("m.content", "messages if m.role == 'user'"), "chat template", "problem", "assistant message"),
        (writing("m.content", "messages[-9:]"), "chat template", "problem", "many turns"),
        (writing("m.content[:2000]"), "chat template", "problem", "a long message"),
        (SHAREGPT, "message shape", "warning", "role under `from`, the text under `value`, `human` for `user`"),
        (SHAPES["parts"], "message shape", "warning", "typed parts"),
        (calling("{{ c.function.name + c.function.arguments }}"), "message shape", "warning", "a JSON string"),
        (speakers("m.role", "m.content", "pupil", "tutor"), "message shape", "warning", "turns alike"),
        (calling(""), "tools", "warning", "The template leaves out earlier calls"),
        (NAMED, "tools", "warning", "The `tool_use` template leaves out earlier calls"),
        (NAMED | {"tool_use": LAST_ONLY}, "tools", "problem", "is refused"),
    ],
)
def test_each_finding(template, check, status, words, tmp_path):
    (finding,) = findings(template, tmp_path)
    assert (finding.check, finding.status) == (check, status)
    assert words in finding.message
