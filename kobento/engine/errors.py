"""These errors say why a request got no answer. Every message here is safe to show to a client."""

from kobento.runners.pooling.kinds import Kind

# For each kind of model: what it does, and what it is and is for.
_USES: dict[Kind, tuple[str, str]] = {
    "generation": ("generate text", "a language model, for /v1/chat/completions and the other routes that generate"),
    "embedding": ("embed", "an embedding model, for /v1/embeddings and `embed`"),
    "reranking": ("rerank", "a reranker, for /v1/rerank and `rerank`"),
    "classification": ("classify", "a classifier, for /classify and `classify`"),
}


class RequestError(Exception):
    code = "request_failed"

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class InvalidRequest(RequestError):
    code = "invalid_value"


class ContextExceeded(InvalidRequest):
    code = "context_length_exceeded"


class UnknownModel(RequestError):
    code = "model_not_found"


class ModelUnavailable(RequestError):
    code = "model_unavailable"


class ReloadFailed(RequestError):
    code = "reload_failed"


class GenerationFailed(RequestError):
    code = "generation_failed"


class NotFinite(GenerationFailed):
    def __init__(self) -> None:
        super().__init__("The model's outputs are not finite numbers.")


class EngineClosed(GenerationFailed):
    def __init__(self) -> None:
        super().__init__("The engine has been closed.")


class BusyAtFork(GenerationFailed):
    def __init__(self) -> None:
        super().__init__(
            "This process was forked while the model was busy, so its copy is in the middle of a call. "
            "Open the model after the fork, or start the process with multiprocessing's `spawn`."
        )


class ShuttingDown(RequestError):
    code = "shutting_down"

    def __init__(self) -> None:
        super().__init__("The server is shutting down. Try again.")


class Overloaded(RequestError):
    code = "queue_full"


class DeadlineExceeded(RequestError):
    code = "deadline_exceeded"


class WrongKind(InvalidRequest):
    code = "wrong_kind_of_model"

    def __init__(self, model: str, kind: Kind, asked: Kind) -> None:
        action, _ = _USES[asked]
        _, description = _USES[kind]
        super().__init__(f"The model {model!r} can't {action}. It is {description}.", "model")
