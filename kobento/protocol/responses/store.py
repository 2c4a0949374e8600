"""The store holds what `previous_response_id` and `item_reference` point to."""

from collections import OrderedDict
from typing import Literal

from kobento.protocol.errors import UnknownResponse

MAX_ENTRIES = 8192
MAX_BYTES = 64 << 20

EntryKind = Literal["response", "item"]


class ResponseStore:
    """The store keeps the JSON of each recent response's conversation, and of each of its items.

    What has gone unused the longest goes first. When bytes are short, that time is weighed by size, so a few huge
    requests push each other out, and not everyone's conversations.
    """

    def __init__(self, max_entries: int = MAX_ENTRIES, max_bytes: int = MAX_BYTES) -> None:
        self._entries: OrderedDict[tuple[EntryKind, str], bytes] = OrderedDict()  # the most recently used is last
        self._max_entries = max_entries
        self._free_bytes = max_bytes

    def put(self, kind: EntryKind, id: str, content: bytes) -> None:
        self._entries[kind, id] = content
        self._free_bytes -= len(content)
        if len(self._entries) > self._max_entries:
            _, oldest = self._entries.popitem(last=False)
            self._free_bytes += len(oldest)
        if self._free_bytes < 0:
            self._free_space()

    def _free_space(self) -> None:
        """Drops entries until the rest fit, starting with the one whose age times its size is greatest."""
        costs = {key: age * len(content) for age, (key, content) in enumerate(reversed(self._entries.items()))}
        for key in sorted(costs, key=costs.__getitem__, reverse=True):
            if self._free_bytes >= 0:
                return
            self._free_bytes += len(self._entries.pop(key))

    def get(self, kind: EntryKind, id: str, field: str) -> bytes:
        """Returns an entry and marks it as used. Raises UnknownResponse, naming `field`, if it is not stored."""
        if (kind, id) not in self._entries:
            raise UnknownResponse(
                f"{field} names the {kind} {id!r:.80}, which is not stored. Only recent responses are kept, and only "
                "until the server restarts. Send the whole conversation as input.",
                field,
            )
        self._entries.move_to_end((kind, id))
        return self._entries[kind, id]
