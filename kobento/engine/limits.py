"""These are the limits on one request, and on what it leaves behind. docs/reliability.md lists them."""

from kobento import pictures
from kobento.engine.errors import InvalidRequest

MESSAGES = 4096
PROMPTS = 256
TEXTS = 2048  # to embed, rerank or classify
ALL_TEXT_TOKENS = 2048 * 512
CHOICES = 128  # `n`
ALL_CHOICES = 1024  # prompts x n
STOP_STRINGS = 256
STOP_LENGTH = 1024
TOKEN_IDS = 1024  # in logit_bias, and in stop_token_ids
ID_CHARACTERS = 1024  # in a cache salt, or in the id of an item or a call
TOP_LOGPROBS = 20
TOOLS = 512
CALLS = 8  # in one answer
SCHEMA_CHARACTERS = 256 * 1024
OPTIONAL_PROPERTIES = 1024  # of one object, with no required one between them: they cost their number squared
PICTURES = 64  # in one conversation
PICTURE_BYTES = pictures.MOST_BYTES
PICTURE_PIXELS = 36_000_000  # which holds a page that was scanned at 600 dots to the inch
JPEG_PIXELS = 64_000_000  # a large one is decoded at half its size
PICTURE_SIDE = 65_535  # pixels, as in JPEG; scaling takes memory for each
JPEG_SCANS = 100  # each is a pass over all the pixels, and a progressive file has about ten
ALL_PIXELS = 256_000_000
SEEN_PICTURE_BYTES = 64 << 20  # for the pictures that one model has lately seen
MAX_TOKENS = 256 * 1024
# Tokens over all choices, each counted once more for every alternative in its logprobs. It bounds the
# memory of an answer, also when the client stops reading.
OUTPUT_ENTRIES = 1024 * 1024


def prompt_characters(context: int) -> int:
    """Returns the most characters that a prompt may have. A longer one is refused without being tokenised.

    It is far more than any real text has in `context` tokens.
    """
    return max(256 * 1024, 16 * context)


def check(field: str, size: int, limit: int, unit: str = "entries") -> None:
    """Raises InvalidRequest if the field's size is past its limit."""
    if size > limit:
        raise InvalidRequest(f"{field} has {size:,} {unit}, past the limit of {limit:,}.", field)
