"""These are the requests that every route translates to, and the results that come back."""

import math
import secrets
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from kobento.engine import limits
from kobento.engine.errors import InvalidRequest
from kobento.runners.pooling.kinds import Kind

if TYPE_CHECKING:  # BentoML's supervisor reads this file, and needs no numpy
    from kobento.runners.weights.floats import Array

Message = dict[str, Any]  # as chat templates take it: a role, content that is a string, and perhaps tool_calls
# A message's content has this in the place of each of its `pictures`. No client can know it, so none can write it.
PICTURE_MARK = f"picture{secrets.token_hex(12)}"
Options = dict[str, Any]  # some fields of SamplingParams
FinishReason = Literal["stop", "length", "tool_calls"]

UNTIL_CONTEXT_ENDS = -1  # as `max_tokens`

WITH_PICTURES = 1 << 40  # as a size: even a small file may take long to decode, and the first one loads a tower
_ITEM_SIZE = 64  # what a message or a text costs to prepare beside its own characters

_RANGES = {
    "max_tokens": (0, limits.MAX_TOKENS),
    "min_tokens": (0, limits.MAX_TOKENS),
    "temperature": (0, 2),
    "top_p": (0, 1),
    "top_k": (-1, math.inf),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 10),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "n": (1, limits.CHOICES),
}


@dataclass(frozen=True)
class SamplingParams:
    """These options say how an answer's tokens are drawn, and when it ends.

    The defaults here hold where neither the model's settings, the route nor the generation config has one.
    """

    max_tokens: int = 512
    min_tokens: int = 0
    temperature: float = 0.7  # 0 is greedy
    top_p: float = 0.95
    top_k: int = 50  # 0 and -1 turn it off
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int = field(default_factory=lambda: secrets.randbits(63))
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    n: int = 1
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        for name, (lowest, highest) in _RANGES.items():
            if not lowest <= getattr(self, name) <= highest:
                allowed = f"at least {lowest}" if highest == math.inf else f"from {lowest} to the limit of {highest:,}"
                raise InvalidRequest(f"{name} must be {allowed}.", name)
        limits.check("stop", len(self.stop), limits.STOP_STRINGS)
        limits.check("stop", max(map(len, self.stop), default=0), limits.STOP_LENGTH, "characters in a string")
        limits.check("stop_token_ids", len(self.stop_token_ids), limits.TOKEN_IDS)
        limits.check("logit_bias", len(self.logit_bias), limits.TOKEN_IDS)
        if not all(-100 <= bias <= 100 for bias in self.logit_bias.values()):
            raise InvalidRequest("Each value of logit_bias must be from -100 to 100.", "logit_bias")


@dataclass(frozen=True)
class Constraint:
    """The answer must be JSON that fits a schema, match a regex, or be one of some strings."""

    kind: Literal["json", "regex", "choice"]
    value: Any
    field: str  # as the client named it


@dataclass(frozen=True)
class Tools:
    functions: list[dict[str, Any]]  # each with a name, and perhaps a description and parameters
    required: bool = False
    only: str | None = None  # the one that must be called
    parallel: bool = True

    def wrapped(self) -> list[dict[str, Any]]:
        """Returns the functions as chat templates take them."""
        return [{"type": "function", "function": function} for function in self.functions]


@dataclass(frozen=True)
class Picture:
    """This is a picture as its client gave it. Nothing about it has been checked."""

    url: str = field(repr=False)  # only a data URL is taken
    part_type: str  # as the client named it
    low_detail: bool = False


@dataclass(frozen=True)
class Infill:
    """The answer fills the gap between a prompt and this suffix."""

    suffix: str
    other_files: list[tuple[str, str]] = field(default_factory=list)  # the name and the text of each

    @property
    def characters(self) -> int:
        return len(self.suffix) + sum(len(name) + len(text) for name, text in self.other_files)


@dataclass(frozen=True)
class Request:
    """A request asks a model to answer a conversation, or to continue some prompts."""

    kind: ClassVar[Kind] = "generation"

    messages: list[Message] = field(default_factory=list)
    model: str | None = None
    options: Options = field(default_factory=dict)  # what the client asked for
    route: str | None = None  # a model may claim the requests of a route that name no model
    route_defaults: Options = field(default_factory=dict)
    prompts: list[str | list[int]] | None = None  # text or ids to continue as they are, in place of messages
    infill: Infill | None = None  # it goes with `prompts`
    echo: bool = False  # each answer starts with its prompt
    logprobs: int | None = None  # how many alternatives to give beside each token's log-probability
    constraint: Constraint | None = None
    tools: Tools | None = None
    template_options: dict[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    answer_so_far: list[int] = field(default_factory=list)  # ids of a cut-off answer, which is repeated and goes on
    text_only: bool = False  # its reader never sees `reasoning`
    warms_cache: bool = False  # a conversation's `max_tokens` may then be 0
    cache_salt: str | None = None  # it shares prefixes only with requests that have the same one

    @property
    def pictures(self) -> list[Picture]:
        return [picture for message in self.messages for picture in message.get("pictures", ())]

    @property
    def size(self) -> int:
        """What the request costs to prepare, roughly in characters. With a picture, it is WITH_PICTURES."""
        if self.pictures:
            return WITH_PICTURES
        size = 0
        for message in self.messages:
            size += _ITEM_SIZE + len(message["content"]) + len(str(message.get("tool_calls")))
        size += sum(map(len, self.prompts or ())) + len(self.answer_so_far)
        if self.infill:
            size += self.infill.characters + _ITEM_SIZE * len(self.infill.other_files)
        return size + len(str([self.constraint, self.tools, self.template_options]))


TextInput = str | tuple[str, str] | list[int]  # a text, a pair of texts, or token ids


@dataclass(frozen=True)
class PoolingRequest:
    """This asks for a vector for each input: its embedding, its score, or the probabilities of its labels."""

    route: ClassVar[None] = None

    kind: Kind
    inputs: list[TextInput]
    model: str | None = None
    field: str = "input"  # as the client named the inputs
    first_index: int = 0  # the number that an error gives the first input, if they are part of a longer list
    truncate: bool | None = None  # None leaves it to the model's settings
    truncation_side: Literal["left", "right"] | None = None  # where an input loses tokens; None is the tokenizer's side
    max_tokens: int | None = None  # of an input, if that is less than the model's limit
    max_second_tokens: int | None = None  # the second text of a pair is cut to this first
    prompt_name: str | None = None
    dimensions: int | None = None
    cache_salt: str | None = None

    def __post_init__(self) -> None:
        limits.check(self.field, len(self.inputs), limits.TEXTS)
        if not self.inputs:
            raise InvalidRequest(f"{self.field} must hold at least one text.", self.field)

    @property
    def size(self) -> int:
        """What the request costs to prepare, roughly in characters."""
        size = 0
        for given in self.inputs:
            length = sum(map(len, given)) if isinstance(given, tuple) else len(given)
            size += _ITEM_SIZE + length
        return size


AnyRequest = Request | PoolingRequest


@dataclass(slots=True)
class Logprob:
    """A token's log-probability is that of the model's own distribution, before penalties, filters and temperature."""

    id: int
    token: bytes
    logprob: float | None  # None for a prompt's first token
    top: list[tuple[bytes, float]]


@dataclass(frozen=True)
class ToolCall:
    """This is a call, or a piece of one. In a stream, a piece without a name has more of the last call's arguments."""

    name: str
    arguments: str  # JSON, unless the token limit cut it off


@dataclass(slots=True)
class Delta:
    """A delta is what one token adds to a choice. Its text is empty while a character or a stop string is incomplete.

    A text that is pooled gets a single one, with its vector.
    """

    choice: int
    text: str = ""
    finish_reason: FinishReason | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    stop_string: str | None = None  # the one that ended the answer
    in_call: bool = False  # the last call has not ended
    filled_context: bool = False  # the end of the context has ended the answer, before `max_tokens` did
    vector: "Array | None" = None
    labels: tuple[str, ...] = ()  # of a classifier's vector

    def extend(self, later: "Delta") -> None:
        """Adds a later delta of the same choice to this one."""
        self.text += later.text
        self.reasoning += later.reasoning
        for piece in later.tool_calls:
            if piece.name:
                self.tool_calls.append(piece)
            else:
                call = self.tool_calls[-1]
                self.tool_calls[-1] = ToolCall(call.name, call.arguments + piece.arguments)
        self.logprobs += later.logprobs
        self.finish_reason = later.finish_reason
        self.stop_string = later.stop_string
        self.in_call = later.in_call
        self.filled_context = later.filled_context
        self.vector = later.vector
        self.labels = later.labels


@dataclass
class Usage:
    prompt_tokens: int
    completion_tokens: int = 0
    cached_tokens: int = 0  # of the prompt
    reasoning_tokens: int = 0  # of the completion

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens
