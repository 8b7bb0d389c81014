"""A request's choices, from their submission until the client has the answer or has left."""

import asyncio

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rankguard.api.generation.backend import Backend
from rankguard.api.generation.choice import Choice, Listener, usage_of
from rankguard.api.generation.validation import validate_answer
from rankguard.api.http.bodies import json_response, while_connected
from rankguard.api.http.recipients import Recipient
from rankguard.api.work import stop_if_abandoned

FREED_AT_ONCE = 2**19  # In prompt tokens. Freeing a list visits each of its items.
ON_LOOP_BYTES = 2**14  # A larger answer is encoded in a thread.


class Answer(Response, Listener):
    """Submits the choices when it is sent, and aborts the unfinished ones however that ends.

    This class does not stream: it leaves all tokens unread until every choice has finished.
    """

    def __init__(self, backend: Backend, choices: list[Choice], recipient: Recipient) -> None:
        self._backend = backend
        self._choices = choices
        self._recipient = recipient
        self._backlog: dict[Choice, None] = {}  # The choices that the task has yet to attend to, oldest first.
        self._woken = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for choice in self._choices:
            choice.listener = self
        self._backend.service.submit({choice.request: choice for choice in self._choices if not choice.finish_reason})
        scope["exchange"].choices = self._choices
        try:
            await while_connected(receive, self._respond(scope, receive, send))
        finally:
            self._abort()
            self._backlog.clear()
            _free_in_pieces(list(self._choices))
            self._choices = []  # The choices point back here, and that cycle would wait for the garbage collector.

    def on_finish(self, choice: Choice) -> None:
        self._recipient.check_finish(choice)
        self._add_to_backlog(choice)

    def _add_to_backlog(self, choice: Choice) -> None:
        self._backlog[choice] = None
        self._wake()

    def _wake(self) -> None:
        self._woken.set()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        """An error that is raised before anything has been sent becomes the response."""
        await self._recipient.send_whole(self._whole, self._choices, scope, receive, send)

    async def _whole(self) -> Response:
        choices, unfinished = self._choices, len(self._choices)
        while unfinished:
            await self._woken.wait()
            self._woken.clear()
            self._raise_first_error()
            unfinished -= len(self._backlog)
            self._backlog.clear()
        for choice in choices:
            await validate_answer(choice, self._backend)

        def whole() -> Response:
            events = []
            for choice in choices:
                stop_if_abandoned()
                events.append(choice.read(choice.tokens_generated, True))
            return json_response(self._recipient.writer.whole(events, usage_of(choices)))

        size = sum(choice.answer_bytes for choice in choices)
        return whole() if size <= ON_LOOP_BYTES else await self._backend.workers.run(whole, size)

    def _raise_first_error(self) -> None:
        if error := next((choice.error for choice in self._backlog if choice.error), None):
            raise error

    def _abort(self) -> None:
        for choice in self._choices:
            if choice.finish_reason is None:
                self._backend.service.abort(choice.request)


def _free_in_pieces(choices: list[Choice]) -> None:
    """Frees some choices now and the others later, since freeing all long prompts at once would pause every stream."""
    tokens = 0
    while choices and tokens < FREED_AT_ONCE:
        tokens += choices.pop().request.prompt_length
    if choices:
        asyncio.get_running_loop().call_later(0.01, _free_in_pieces, choices)
