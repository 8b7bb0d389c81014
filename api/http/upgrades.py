"""Answers in HTTP/1.1 a request that offers another protocol, as Java's HttpClient offers `h2c` by default."""

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class NoUpgradeProtocol(HttpToolsProtocol):
    """httptools skips the body of an upgrade request, so a new parser gets the head again without `Upgrade`."""

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        rest = memoryview(data)
        try:
            while True:
                try:
                    self.parser.feed_data(rest)
                    return
                except httptools.HttpParserUpgrade as upgrade:
                    rest = rest[upgrade.args[0] :]
                    self._decline_upgrade()
        # httptools treats CONNECT as an upgrade, whatever its headers.
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.logger.warning(problem := "Invalid HTTP request received.")
            self.send_400_response(problem)

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _decline_upgrade(self) -> None:
        start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = [b"%b: %b" % (name, value) for name, value in self.headers if name != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)  # The old parser reads nothing more after `Connection: close`.
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # uvicorn sets the same option.
        self.parser.feed_data(b"\r\n".join([start, *headers, b"", b""]))
