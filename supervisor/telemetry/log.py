"""Standard error, written by a thread. Nothing waits for a log that nobody reads: its lines are dropped and counted."""

import json
import logging
import os
import sys
import threading
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime

KEPT_LINES = 1000
EXIT_SECONDS = 1


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        return json.dumps({"time": time, "level": record.levelname.lower(), "message": super().format(record)})


class Log:
    """A stream for `logging`."""

    def __init__(self) -> None:
        self.dropped = 0
        self._reported = 0
        self._formatter = logging.Formatter()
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

    def use_json(self) -> None:
        self._formatter = _JsonFormatter()
        for handler in logging.getLogger().handlers:
            handler.setFormatter(self._formatter)

    def complain(self, message: str) -> None:
        """As text, it has no time or level before it."""
        self.write(self._line(message))

    def finish(self) -> None:
        """Gives the last lines a moment to get out."""
        with self._changed:
            self._changed.wait_for(lambda: not self._lines, EXIT_SECONDS)

    def _line(self, message: str) -> str:
        return self._formatter.format(logging.makeLogRecord({"msg": message, "levelname": "ERROR"})) + "\n"

    def _write_forever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
            written = _write(self._lines[0])
            if written and len(self._lines) == 1 and (lost := self.dropped - self._reported):
                notice = self._line(f"rankguard: {lost} log lines were dropped, since the log could not be written")
                self._reported += lost if _write(notice) else 0
            with self._changed:
                self.dropped += not written
                self._lines.popleft()
                self._changed.notify_all()


def _write(text: str) -> bool:
    with suppress(OSError, ValueError):
        if sys.stderr is not sys.__stderr__:  # A progress bar swaps it, so that lines land above the bar.
            sys.stderr.write(text)
            return True
        # Not through sys.stderr, whose lock Python needs in order to exit.
        data = text.encode(errors="backslashreplace")
        while data:
            data = data[os.write(2, data) :]
        return True
    return False


LOG = Log()
