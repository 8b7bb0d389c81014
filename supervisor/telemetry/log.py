"""Standard error, written by a thread. Nothing waits for a log that nobody reads: its lines are dropped and counted."""

import json
import logging
import os
import sys
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

from rankguard.spec.settings.schema import HttpSettings

KEPT_LINES = 1000
EXIT_SECONDS = 1
LISTED_ITEMS = 20
LONGEST_FOREIGN_LINE = 2**16


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": super().format(record)}
        return json.dumps(line | getattr(record, "fields", {}))


class Log:
    """A stream for `logging`. With `extra={"fields": ...}`, a line in JSON has those too."""

    def __init__(self) -> None:
        self.dropped = 0
        self._reported = 0
        self._formatter = logging.Formatter()
        self._descriptor = 2
        self._reader: threading.Thread | None = None
        self._lines: deque[str] = deque()  # The first is being written.
        self._changed = threading.Condition()
        self._writer = threading.Thread(target=self._write_forever, name="log", daemon=True)

    def write(self, line: str) -> None:
        with self._changed:
            if not self._writer.ident:
                self._writer.start()
            if len(self._lines) < KEPT_LINES:
                self._lines.append(line)
                self._changed.notify_all()
            else:
                self.dropped += 1

    def configure(self, settings: HttpSettings) -> None:
        level = logging.getLevelNamesMapping()[settings.log_level.upper()]
        logging.getLogger("rankguard").setLevel(level)
        logging.getLogger().setLevel(max(level, logging.WARNING))  # The root logger serves the libraries.
        if settings.log_format == "json":
            self._formatter = _JsonFormatter()
            for handler in logging.getLogger().handlers:
                handler.setFormatter(self._formatter)

    def capture_output(self) -> None:
        """From now on, what libraries and child processes print becomes lines of the log, in its format."""

        def read() -> None:
            with os.fdopen(reading, errors="replace") as pipe:
                while line := pipe.readline(LONGEST_FOREIGN_LINE):
                    if line.strip():
                        self.write(self._line(line.rstrip(), "WARNING"))

        self._descriptor = os.dup(2)
        reading, writing = os.pipe()
        for descriptor in (1, 2):
            os.dup2(writing, descriptor)
        os.close(writing)
        self._reader = threading.Thread(target=read, name="output", daemon=True)
        self._reader.start()

    def complain(self, message: str) -> None:
        """Writes a message for the operator. In a text log, the line has no time or level before it."""
        self.write(self._line(message))

    def finish(self) -> None:
        """Gives the last lines a moment to get out."""
        if self._reader:
            for descriptor in (1, 2):
                os.dup2(self._descriptor, descriptor)
            self._reader.join(EXIT_SECONDS)
        with self._changed:
            self._changed.wait_for(lambda: not self._lines, EXIT_SECONDS)

    def _line(self, message: str, level: str = "ERROR") -> str:
        return self._formatter.format(logging.makeLogRecord({"msg": message, "levelname": level})) + "\n"

    def _write_forever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
            written = _write(self._descriptor, self._lines[0])
            if written and len(self._lines) == 1 and (lost := self.dropped - self._reported):
                notice = self._line(f"rankguard: {lost} log lines were dropped, since the log could not be written")
                self._reported += lost if _write(self._descriptor, notice) else 0
            with self._changed:
                self.dropped += not written
                self._lines.popleft()
                self._changed.notify_all()


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def listed(items: Sequence[str | int]) -> str:
    """Text is quoted, with its control characters spelled out, so that no id can forge a line."""
    more = f" and {len(items) - LISTED_ITEMS} more" if len(items) > LISTED_ITEMS else ""
    return ", ".join(map(repr, items[:LISTED_ITEMS])) + more


def log_end_of_drain(cut: list[str], answering: int) -> None:
    """`cut` has the unfinished requests' ids. `answering` counts the connections still owed bytes, theirs included."""
    unread = max(0, answering - len(cut))
    ids = f" ({listed(cut)})" if cut else ""
    text = f"it cut {counted(len(cut), 'request')}{ids} and {counted(unread, 'answer')} still being read"
    level, text = (logging.WARNING, text) if cut or unread else (logging.INFO, "it cut nothing")
    fields = {"cut_request_ids": cut, "answers_unread": unread}
    logging.getLogger("rankguard").log(level, "the drain is over: %s", text, extra={"fields": fields})


def _write(descriptor: int, text: str) -> bool:
    with suppress(OSError, ValueError):
        if sys.stderr is not sys.__stderr__:  # A progress bar swaps it, so that lines land above the bar.
            sys.stderr.write(text)
            return True
        # Not through sys.stderr, whose lock Python needs in order to exit.
        data = text.encode(errors="backslashreplace")
        while data:
            data = data[os.write(descriptor, data) :]
        return True
    return False


LOG = Log()
