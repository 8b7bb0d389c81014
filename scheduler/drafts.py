"""Guesses at a request's next tokens, which a step then verifies. They are copied from the request's own text.

Every guess is scored when the real token comes, whether it was drafted or not. So the odds are known for free, and a
step gets drafts only if they should pay.
"""

from collections.abc import Collection

from rankguard.scheduler.request import Lookup, Request
from rankguard.spec.speculation import Speculation

MOST_STREAMS = 32  # With more, a step has no arithmetic to spare, and the searches would add up.
SEARCHED_TOKENS = 2**16
MOST_NEW_TOKENS = 2**14  # The tokens indexed in one step, over all requests. A long prompt takes several steps.
LONG_MATCH = 16  # Longer matches have the same odds as this one.
LEARNING_RATE = 1 / 32
WORST_ODDS = 0.3  # A draft must beat these odds, however little it costs.
# No step is queued behind one with drafts. This is the time lost by that, as a share of a step.
WAITING_COST = 0.1


class NgramDrafter:
    def __init__(self, speculation: Speculation, rows_per_weight_read: int) -> None:
        self._most, self._ngrams = speculation.num_speculative_tokens, speculation.ngrams
        self._rows_per_weight_read = rows_per_weight_read
        self._odds = [length / (length + 5) for length in range(LONG_MATCH + 1)]  # That a match goes on, by length.

    def propose(self, running: Collection[Request]) -> dict[Request, list[int]]:
        """A draft pays if it is likelier to give a token than its row is to slow the step by one token's worth."""
        streams = len(running)
        if streams > MOST_STREAMS:
            return {}
        cost = max(WORST_ODDS, streams / (streams + self._rows_per_weight_read))
        proposals, gain, allowance = {}, 0.0, MOST_NEW_TOKENS
        for request in running:
            if not request.generated or request.unplanned != 1 or request.sits_out:
                continue
            new = request.tokens[len(request.lookup.text) : len(request.lookup.text) + allowance]
            allowance -= len(new)
            if self._follow(request, new):
                tokens, lookup, odds = request.tokens, request.lookup, 1.0
                drafts: list[int] = []
                for index in range(min(self._most, request.max_tokens - request.generated - 1)):
                    if (odds := odds * self._odds[min(lookup.matched + index, LONG_MATCH)]) <= cost:
                        break
                    at = lookup.source + index
                    drafts.append(tokens[at] if at < len(tokens) else drafts[at - len(tokens)])
                    proposals[request], gain = drafts, gain + odds - cost
        return proposals if gain > WAITING_COST * streams else {}

    def _follow(self, request: Request, new: list[int]) -> bool:
        """Indexes new tokens. Returns whether the request's last tokens have occurred before."""
        tokens, lookup = request.tokens, request.lookup
        if new:
            for token in new:
                if not lookup.source:
                    break
                length, is_right = min(lookup.matched, LONG_MATCH), tokens[lookup.source] == token
                self._odds[length] += LEARNING_RATE * (is_right - self._odds[length])
                lookup.source, lookup.matched = (lookup.source + 1, lookup.matched + 1) if is_right else (0, 0)
            lookup.text += "".join([chr(token & 0xFFFFF) for token in new])
            if len(lookup.text) == len(tokens):
                self._search(lookup)
        return lookup.source > 0 and len(lookup.text) == len(tokens)

    def _search(self, lookup: Lookup) -> None:
        """Finds the latest of the longest matches, unless the one in hand is as long."""
        text, end = lookup.text, len(lookup.text)
        for length in self._ngrams:
            if length > lookup.matched:
                if (found := text.rfind(text[-length:], max(0, end - SEARCHED_TOKENS), end - 1)) < 0:
                    return
                lookup.source = source = found + length
                while length < min(LONG_MATCH, source) and text[source - length - 1] == text[end - length - 1]:
                    length += 1
                lookup.matched = length
