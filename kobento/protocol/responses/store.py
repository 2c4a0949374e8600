"""What `previous_response_id` and `item_reference` point to."""

from collections import OrderedDict
from typing import Literal

from kobento.protocol.errors import UnknownResponse

MAX_ENTRIES = 8192
MAX_BYTES = 64 << 20
LARGE_BYTES = 256 << 10

EntryKind = Literal["response", "item"]


class ResponseStore:
    """The JSON of each recent response's conversation, and of each of its items. The longest unused go first.

    Large entries push others out of only half of the room, so a few requests can't cost everyone their conversations.
    """

    def __init__(self, max_entries: int = MAX_ENTRIES, max_bytes: int = MAX_BYTES) -> None:
        self._entries: OrderedDict[tuple[EntryKind, str], bytes] = OrderedDict()
        self._max_entries = max_entries
        self._max_bytes = max_bytes
        self._bytes = 0
        self._large_bytes = 0

    def put(self, kind: EntryKind, id: str, content: bytes) -> None:
        self._entries[kind, id] = content
        self._count(content, 1)
        while self._bytes > self._max_bytes and self._large_bytes > self._max_bytes // 2:
            oldest_large = next(key for key, kept in self._entries.items() if len(kept) > LARGE_BYTES)
            self._count(self._entries.pop(oldest_large), -1)
        while self._bytes > self._max_bytes or len(self._entries) > self._max_entries:
            self._count(self._entries.popitem(last=False)[1], -1)

    def get(self, kind: EntryKind, id: str, field: str) -> bytes:
        if (kind, id) not in self._entries:
            raise UnknownResponse(
                f"{field} names the {kind} {id!r:.80}, which is not stored. Only recent responses are kept, and only "
                "until the server restarts. Send the whole conversation as input.",
                field,
            )
        self._entries.move_to_end((kind, id))
        return self._entries[kind, id]

    def _count(self, content: bytes, sign: int) -> None:
        self._bytes += sign * len(content)
        if len(content) > LARGE_BYTES:
            self._large_bytes += sign * len(content)
