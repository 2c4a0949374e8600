"""Why a request got no answer. Every message here is safe to show to a client."""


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
        super().__init__("The model's logits are not finite numbers.")


class EngineClosed(GenerationFailed):
    def __init__(self) -> None:
        super().__init__("The engine has been closed.")


class ShuttingDown(RequestError):
    code = "shutting_down"

    def __init__(self) -> None:
        super().__init__("The server is shutting down. Try again.")


class Overloaded(RequestError):
    code = "queue_full"


class DeadlineExceeded(RequestError):
    code = "deadline_exceeded"
