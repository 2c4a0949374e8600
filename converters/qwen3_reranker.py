"""This module completes Qwen3-Reranker as it was first published, which left its prompt to the model card.

Those files are a chat model's, down to a template that drops a query and a document. Only the model's name tells them
apart. With the template of its own prompt, it is a reranker to Kobento and to sentence-transformers alike.
"""

import re
from pathlib import Path

from kobento.runners.files.file_names import CHAT_TEMPLATE, MODULES
from kobento.runners.files.json_files import read_config_json
from kobento.runners.pooling.kinds import has_pair_template, purpose_of

TEMPLATE_FILES = {CHAT_TEMPLATE: Path(__file__).with_suffix(".jinja")}
NOTE = "It is a Qwen3-Reranker without its prompt, so it gets that as its chat template."

_NAME = re.compile(r"qwen3[-_]reranker", re.IGNORECASE)
_CARD_TITLE = re.compile(rb"^# Qwen3-Reranker", re.MULTILINE)


def lacks_its_template(source: str, folder: Path) -> bool:
    """Whether the model of this source, whose settings are in `folder`, is a Qwen3-Reranker in that first form."""
    if (folder / MODULES).exists() or not _is_called_qwen3_reranker(source, folder):
        return False
    if purpose_of(folder).output != "logits":  # a copy with a score head expects its users to write the prompt
        return False
    return read_config_json(folder, required=False).get("model_type") == "qwen3" and not has_pair_template(folder)


def _is_called_qwen3_reranker(source: str, folder: Path) -> bool:
    """Whether the source is called Qwen3-Reranker, or else its model card is, as in a renamed copy of the repo."""
    path = Path(source)
    if not path.is_absolute():
        path = Path(source.partition("@")[0])
    elif path.parent.name == "snapshots":  # in Hugging Face's cache, as models--OWNER--NAME/snapshots/COMMIT
        path = path.parents[1]
    if _NAME.search(path.name):
        return True
    card = folder / "README.md"
    return card.is_file() and bool(_CARD_TITLE.search(card.read_bytes()))
