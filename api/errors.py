"""Errors that a request brings on itself. Each dialect has its own form for them."""

from rankguard.scheduler.request import RequestError


class BadField(RequestError):
    def __init__(self, field: str, problem: str, status: int = 400) -> None:
        super().__init__(status, f"{field}: {problem}", retry=False)
        self.field = field
        self.problem = problem


def internal_error() -> RequestError:
    return RequestError(500, "the server met an unexpected error; its log has the details", retry=False)
