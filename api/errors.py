"""Errors that a request causes itself. Each dialect has its own format for them."""

from rankguard.scheduler.request import RequestError

_MAX_MESSAGE_CHARACTERS = 2000  # A message may quote the request.


class BadField(RequestError):
    def __init__(self, field: str, problem: str, status: int = 400) -> None:
        super().__init__(status, f"{field}: {problem}", retry=False)
        self.field = field
        self.problem = problem


class PastContext(BadField):
    """The prompt is too long. Each dialect signals this in its own way, which makes agents shorten their history."""


class CannotFinish(RequestError):
    """Tells a gateway that this replica cannot continue the answer, but that a different replica may."""

    def __init__(self, reason: str) -> None:
        super().__init__(503, reason, retry=True)


def past_context(field: str, max_model_len: int, detail: str) -> PastContext:
    return PastContext(field, f"this model's maximum context length is {max_model_len} tokens, {detail}")


def only_text(field: str, kind: str) -> BadField:
    return BadField(field, f"a content part of the type `{kind}` is not supported: only text is served")


def is_past_context(error: RequestError) -> bool:
    return isinstance(error, PastContext)


def message_of(error: RequestError) -> str:
    return str(error)[:_MAX_MESSAGE_CHARACTERS]


def internal_error() -> RequestError:
    return RequestError(500, "the server met an unexpected error; its log has the details", retry=False)
