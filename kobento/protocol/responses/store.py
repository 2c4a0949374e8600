"""What `previous_response_id` and `item_reference` point to."""

from collections import OrderedDict

from kobento.protocol.errors import UnknownResponse

MAX_ENTRIES = 8192
MAX_BYTES = 64 << 20


class ResponseStore:
    """The JSON of each recent response's conversation, and of each of its items. The longest unused go first."""

    def __init__(self, max_entries: int = MAX_ENTRIES, max_bytes: int = MAX_BYTES) -> None:
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self._max_entries = max_entries
        self._free_bytes = max_bytes

    def put(self, key: str, content: bytes) -> None:
        self._entries[key] = content
        self._free_bytes -= len(content)
        while self._free_bytes < 0 or len(self._entries) > self._max_entries:
            self._free_bytes += len(self._entries.popitem(last=False)[1])

    def get(self, key: str, field: str) -> bytes:
        if key not in self._entries:
            raise UnknownResponse(
                f"{field} names {key!r:.80}, which is not stored. Only recent responses are kept, and only until "
                "the server restarts. Send the whole conversation as input.",
                field,
            )
        self._entries.move_to_end(key)
        return self._entries[key]
