"""Tools' results, placed so that the model can tell which call each one answers."""

from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import groupby

from msgspec.structs import replace

from rankguard.api.query import Call, Turn
from rankguard.api.text.fit.texts import NO_RESULT, as_late_result, joined
from rankguard.api.work import stop_if_abandoned


def order_results(turns: list[Turn], *, prints_ids: bool) -> Iterator[Turn]:
    """Puts results right after their calls, and in the calls' order unless the template prints the ids."""
    calls: list[Call] = []
    earlier: dict[str, str] = {}  # The function's name, by its call's id.
    for is_assistant, group in groupby(turns, lambda turn: turn.role == "assistant"):
        stop_if_abandoned()
        run = list(group)
        if is_assistant:
            calls = [call for turn in run for call in turn.calls]
            # Some clients send each call of one answer as a message of its own.
            first = next((place for place, turn in enumerate(run) if turn.calls), len(run) - 1)
            yield from run if prints_ids else [*run[:first], joined(run[first:])]
        elif calls:
            results = [turn for turn in run if turn.role == "tool"]
            yield from results if prints_ids else _in_order(results, calls, earlier)
            yield from (turn for turn in run if turn.role != "tool")
            earlier |= {call.id: call.name for call in calls if call.id}
        else:
            yield from run if prints_ids else (_labelled(turn, earlier) for turn in run)


def _in_order(results: list[Turn], calls: list[Call], earlier: dict[str, str]) -> Iterator[Turn]:
    places: defaultdict[str | None, deque[int]] = defaultdict(deque)
    for place, call in enumerate(calls):
        if call.id:
            places[call.id].append(place)
    answers: list[list[Turn]] = [[] for _ in calls]
    unnamed: deque[Turn] = deque()
    late = []
    for result in results:
        if own := places.get(result.call_id):  # Some clients give several calls one id, or one call several results.
            answers[own.popleft() if len(own) > 1 else own[0]].append(result)
        elif result.call_id in earlier:
            late.append(_labelled(result, earlier))
        else:
            unnamed.append(result)
    for answer in answers:
        if unnamed and not answer:
            answer.append(unnamed.popleft())
    while answers and not answers[-1] and not late:
        answers.pop()
    # A missing result gets a placeholder, since a gap would shift each later result to another call.
    for call, answer in zip(calls, answers, strict=False):
        yield joined(answer) if answer else Turn("tool", NO_RESULT, call_id=call.id)
    yield from (*unnamed, *late)


def _labelled(turn: Turn, earlier: dict[str, str]) -> Turn:
    name = earlier.get(turn.call_id or "") if turn.role == "tool" else None
    return replace(turn, text=as_late_result(name, turn.text)) if name else turn
