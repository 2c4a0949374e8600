"""The ledger records which lines of a batch's input have their row in the output.

It is kept in a temporary database, so memory doesn't grow with the file.
"""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from kobento.engine.errors import InvalidRequest, RequestError
from kobento.errors import KobentoError
from kobento.protocol.errors import openai_error, status_of
from kobento.protocol.fields import Json
from kobento.protocol.json_body import check_size, parse_json
from kobento.protocol.json_lines import lines_of

_ROW_START = b'{"id": "batch_req_'  # how every row of the output begins


class Line(NamedTuple):
    number: int
    id: str  # a hash of the request and the model, so a row can't be taken for the answer to another
    custom_id: str | int | None
    request: Json


class ModelIds(NamedTuple):
    """These are the texts that stand for a model in the ids of its rows."""

    by_content: str  # a hash of its files, with its settings; new rows get this one
    by_source: str  # the name of its source, with its settings; the rows of version 0.1.0 have this one


@contextmanager
def sole_writer(output: Path, requests: Path) -> Iterator[None]:
    """Locks the output for this run. It refuses one that is no file of its own, or that another run is writing."""
    if output.exists() and (not output.is_file() or output.samefile(requests)):
        raise KobentoError(f"--output must be a file of its own, and {output} is not.")
    output = output.resolve()
    if not output.parent.is_dir():
        raise KobentoError(f"{output} can't be written: its folder doesn't exist.")
    file = output.with_name(f".{output.name}.lock")  # the output itself is replaced whenever it is put in order
    try:
        lock = FileLock(file, timeout=0).acquire()
    except Timeout:
        raise KobentoError(f"Another run is writing {output}. Let it finish, or choose another --output.") from None
    except OSError as error:
        raise KobentoError(f"{output} can't be written: {error.strerror}.") from error
    with lock:
        try:
            yield
        finally:
            file.unlink(missing_ok=True)


class Ledger:
    """A ledger appends rows to the output as they come, and puts them in the input's order when it closes."""

    def __init__(self, requests: Path, output: Path) -> None:
        """Reads the input. Nothing is written until it has been resumed and entered."""
        self._output = output.resolve()
        self._database = sqlite3.connect("")
        self._database.create_function("row_id", 2, _row_id, deterministic=True)
        self._database.execute(
            "create table lines "
            "(number integer primary key, id unique, id_by_source unique, custom_id unique, request, row, failed)"
        )
        for number, text in lines_of(requests):
            self._add(number, text)
        if not self.count():
            raise KobentoError(f"{requests} holds no request.")

    def resume(self, model: ModelIds) -> None:
        """Takes the rows that the output has, and refuses one that is not this model's answer to a request."""
        self._database.execute(
            "update lines set id = row_id(?, request), id_by_source = row_id(?, request), row = null "
            "where request not null",
            model,
        )
        if self._output.exists():
            for number, text in lines_of(self._output, limit=-1):
                self._take_earlier_row(number, text)

    def _add(self, number: int, text: bytes) -> None:
        """Adds a line of the input. One that is no valid request gets its error row at once."""
        line = Line(number, id=f"batch_req_line_{number}", custom_id=None, request={})
        try:
            check_size("The line", len(text), text)
            request = parse_json(text)
            custom_id = request.get("custom_id") if isinstance(request, dict) else None
            if type(custom_id) not in (str, int):
                raise InvalidRequest("A line must be an object with a string as its custom_id.", "custom_id")
            line = line._replace(custom_id=custom_id)
            insert = "insert or ignore into lines (number, custom_id, request, failed) values (?, ?, ?, 0)"
            if not self._database.execute(insert, (number, json.dumps(custom_id), text)).rowcount:
                raise InvalidRequest("An earlier line has the same custom_id.", "custom_id")
        except RequestError as error:
            self._database.execute(
                "insert into lines (number, row, failed) values (?, ?, 1)", (number, _row(line, error))
            )

    def _take_earlier_row(self, number: int, text: bytes) -> None:
        """Gives a row of an earlier run to the line that it answers, and raises KobentoError if there is none.

        An error is dropped, and so is a row that was cut off: their lines are tried again.
        """
        try:
            row = json.loads(text)
            row_id = str(row["id"])
            try_again = row["error"] and row_id.startswith("batch_req_")
        except (ValueError, KeyError, TypeError):
            row_id = ""
            try_again = not text.endswith(b"\n") and _ROW_START.startswith(text[: len(_ROW_START)])
        if try_again:
            return
        update = "update lines set row = ? where id = ? or id_by_source = ?"
        if not self._database.execute(update, (text.strip() + b"\n", row_id, row_id)).rowcount:
            raise KobentoError(
                f"Line {number} of {self._output} is not this model's answer to a request of the input. The request "
                "may have changed since, or the model's files, base, precision, context or chat template. "
                "Remove that line, or choose another --output."
            )

    def count(self, condition: str = "true") -> int:
        """Returns the number of lines that meet an SQL condition."""
        return self._database.execute(f"select count(*) from lines where {condition}").fetchone()[0]

    @property
    def missing(self) -> int:
        return self.count("row is null")

    @property
    def failed(self) -> int:
        return self.count("failed")

    def missing_lines(self) -> Iterator[Line]:
        """Yields the lines that have no row. It makes a query for each, since rows are recorded in between."""
        query = "select number, id, request from lines where number > ? and row is null order by number limit 1"
        number = 0
        while found := self._database.execute(query, (number,)).fetchone():
            number, row_id, text = found
            request = json.loads(text)
            yield Line(number, id=row_id, custom_id=request["custom_id"], request=request)

    def record(self, line: Line, result: Json | RequestError) -> None:
        row = _row(line, result)
        failed = isinstance(result, RequestError)
        self._database.execute("update lines set row = ?, failed = ? where number = ?", (row, failed, line.number))
        self._appending.write(row)
        self._appending.flush()

    def __enter__(self) -> "Ledger":
        self._rewrite()
        self._appending = self._output.open("ab")
        return self

    def __exit__(self, *_: object) -> None:
        self._appending.close()
        self._rewrite()

    def _rewrite(self) -> None:
        """Writes the output anew, in the input's order. The old file stays until the new one is whole."""
        draft = self._output.with_name(f".{self._output.name}.draft")
        try:
            with draft.open("wb") as stream:
                query = "select row from lines where row not null order by number"
                stream.writelines(row for (row,) in self._database.execute(query))
                stream.flush()
                os.fsync(stream.fileno())
            if self._output.exists():
                draft.chmod(self._output.stat().st_mode)
            draft.replace(self._output)
        except OSError as error:
            raise KobentoError(f"{self._output} can't be written: {error.strerror}.") from error
        finally:
            draft.unlink(missing_ok=True)


def _row_id(model: str, request: bytes) -> str:
    digest = hashlib.sha256(json.dumps([model, parse_json(request)], sort_keys=True).encode()).hexdigest()
    return f"batch_req_{digest[:32]}"


def _row(line: Line, result: Json | RequestError) -> bytes:
    """Returns the output's row for an answer or an error, as a line of JSON."""
    response: dict[str, Any] = {"status_code": 200, "request_id": line.id.removeprefix("batch_"), "body": result}
    error = None
    if isinstance(result, RequestError):
        response |= {"status_code": status_of(result), "body": openai_error(result)}
        error = {"code": result.code, "message": f"Line {line.number}: {result}"}
    row = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
    return json.dumps(row).encode() + b"\n"
