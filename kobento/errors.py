"""These are the errors that the clients, `LLM` and the commands raise."""

import json


class KobentoError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class BadRequestError(KobentoError):
    """The request is not valid. The message names the field."""


class AuthenticationError(KobentoError):
    """The API key is missing or wrong."""


class ModelNotFoundError(KobentoError):
    """The server has no model of that name."""


class OverloadedError(KobentoError):
    """The queue is full. Try again."""


class UnreachableError(KobentoError):
    """Nothing answers at the URL."""


class IncompleteAnswerError(KobentoError):
    """The stream broke off, or the token limit cut a structured answer short."""


class ModelError(KobentoError):
    """A model can't be fetched, imported or loaded. The message gives the cause and what to do."""


class SettingsError(KobentoError):
    """A setting is not valid. The message names it, and says what is wrong with it."""


_BY_STATUS = {
    400: BadRequestError,
    401: AuthenticationError,
    404: ModelNotFoundError,
    413: BadRequestError,
    429: OverloadedError,
}


def error_for(status: int, message: str) -> KobentoError:
    """Returns the error that stands for an HTTP status."""
    return _BY_STATUS.get(status, KobentoError)(message, status)


def message_in(body: str) -> str:
    """Returns the message in a server's error reply, or the start of a body that has none."""
    try:
        content = json.loads(body[body.index("{") :])
        problems = []
        for problem in content.get("detail", []):
            field = ".".join(map(str, problem["loc"]))
            problems.append(f"{field}: {problem['msg']}")
        if problems:
            return "; ".join(problems)
        error = content["error"]
        return error if isinstance(error, str) else error["message"]
    except (ValueError, KeyError, TypeError):  # a proxy's page, say
        return body[:300]
