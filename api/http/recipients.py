"""The one seam between answering a client and answering a gateway."""

from collections.abc import Awaitable, Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rankguard.api.events import Usage, Writer
from rankguard.api.generation.choice import Choice
from rankguard.scheduler.request import RequestError

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Recipient:
    """A direct client, which gets the dialect's bytes as they are. `GatewayRecipient` wraps them in frames."""

    stream_headers = STREAM_HEADERS
    # Clients retry on a 503 but not on an error event, so a stream's status line waits while no group serves.
    waits_for_group = True

    def __init__(self, writer: Writer) -> None:
        self.writer = writer

    async def restore(self, choices: list[Choice]) -> None:
        """Gives new choices the tokens that the recipient already has. A direct client has none."""

    def check_finish(self, choice: Choice) -> None:
        """May turn a choice's finish into an error."""

    async def send_whole(
        self,
        whole: Callable[[], Awaitable[Response]],
        choices: list[Choice],
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        """Sends an answer that is not streamed. `whole` waits for the choices to finish, and raises their errors."""
        await (await whole())(scope, receive, send)

    def opening(self) -> bytes:
        """Returns what precedes a stream's first chunk."""
        return b""

    def chunk(self, choice: Choice, stop: int, last: bool) -> bytes:
        """Reads the choice up to token `stop`, and returns the bytes for those tokens, which may be empty."""
        return self.writer.chunk(choice.index, choice.read(stop, last))

    def text_template(self) -> bytes | None:
        return self.writer.text_template()

    def keep_alive(self) -> bytes:
        return self.writer.keep_alive()

    def ending(self, outcome: Usage | RequestError) -> bytes:
        return self.writer.ending(outcome)
