"""Puts roles in an order that the template accepts, without losing or reordering any text."""

from dataclasses import dataclass
from itertools import product

from msgspec.structs import replace

from rankguard.api.query import Role, Turn
from rankguard.api.text.fit.probes import Printer, shows
from rankguard.api.text.fit.texts import as_users_text, joined
from rankguard.api.work import stop_if_abandoned

INSTRUCTIONS: tuple[Role, ...] = ("system", "developer")

_CHAT: tuple[Role, ...] = ("user", "assistant", "user")
_LOOP: tuple[Role, ...] = ("user", "assistant", "tool")


@dataclass(frozen=True)
class RoleOrder:
    # Pairs of roles where the template refuses, drops or moves the second after the first. None stands for the start.
    refused: frozenset[tuple[Role | None, Role]] = frozenset()
    # Mistral-Nemo's template prints the system message only inside a user's turn that ends the conversation.
    needs_last_user: bool = False
    # Gemma 3's templates print instructions only inside the user's turn that follows.
    hides_lone_instructions: bool = False
    needs_user: bool = False  # Qwen3.5's templates refuse a tool loop without a user's turn.
    # Llama 3's templates assume that the first turn is a user's, and print only its text.
    needs_user_before_calls: bool = False

    def fit(self, turns: list[Turn]) -> list[Turn]:
        only_instructs = all(turn.role in INSTRUCTIONS for turn in turns)
        fitted = self._fit(turns, hides_start=self.hides_lone_instructions and only_instructs)
        return self._fit(turns, hides_start=True) if self.needs_last_user and fitted[-1].role != "user" else fitted

    def _fit(self, turns: list[Turn], *, hides_start: bool) -> list[Turn]:
        """A late instruction becomes the user's text. Moving it to the start would lose the prefix cache."""
        runs: list[list[Turn]] = []
        speaker: Role | None = None  # The role of the newest turn that is not an instruction.
        was_recast = False
        for turn in self._with_first_user(turns):
            stop_if_abandoned()
            before, role = runs[-1][0].role if runs else None, turn.role
            if role in INSTRUCTIONS:
                is_recast = (speaker, role) in self.refused or (hides_start and before is None)
            else:
                is_recast = role == "tool" and (speaker, role) in self.refused
            if is_recast:
                turn, role = replace(turn, role="user", text=as_users_text(turn), call_id=None), "user"
            shares = before == role == "user" and (is_recast or was_recast)
            if shares or (before and (before, role) in self.refused):
                runs[-1].append(turn)
            else:
                runs.append([turn])
            speaker, was_recast = speaker if role in INSTRUCTIONS else runs[-1][0].role, is_recast
        return [joined(run) for run in runs]

    def _with_first_user(self, turns: list[Turn]) -> list[Turn]:
        """Inserts an empty user's turn if the template needs one, since a client may cut its history anywhere."""
        first = next((place for place, turn in enumerate(turns) if turn.role not in INSTRUCTIONS), None)
        if first is None or turns[first].role == "user":
            return turns
        is_needed = (
            (turns[first].role == "assistant" and (None, "assistant") in self.refused)
            or (turns[first].calls and self.needs_user_before_calls)
            or (self.needs_user and all(turn.role != "user" for turn in turns))
        )
        return [*turns[:first], Turn("user", ""), *turns[first:]] if is_needed else turns


def find_order(printed: Printer) -> RoleOrder:
    """Probes a template. One that cannot print a plain chat gets the roles unchanged, as nothing is known to help."""
    if not shows(printed, *_CHAT):
        return RoleOrder()
    taken: dict[tuple[Role | None, Role], bool] = {
        (None, "assistant"): shows(printed, "assistant", *_CHAT),
        ("user", "user"): shows(printed, "user", *_CHAT),
        ("assistant", "assistant"): shows(printed, "user", "assistant", "assistant", "user"),
    }
    for first, second in product(INSTRUCTIONS, repeat=2):
        taken[first, second] = shows(printed, first, second, *_CHAT, may_move=2)
    # Mistral's templates count turns, so they may accept a late instruction and then refuse the next turn.
    for role in INSTRUCTIONS:
        taken[None, role] = shows(printed, role, *_CHAT, may_move=1)
        taken["user", role] = shows(printed, "user", role, "assistant", "user")
        taken["assistant", role] = shows(printed, "user", "assistant", role, "user")
        taken["tool", role] = taken["user", role]
    if has_loops := shows(printed, *_LOOP):
        taken["tool", "user"] = shows(printed, *_LOOP, *_CHAT)
        taken["user", "tool"] = shows(printed, "user", "tool", "assistant", "user")
        taken[None, "tool"] = shows(printed, "tool", "assistant", "user")
        taken |= {("tool", role): shows(printed, *_LOOP, role, "assistant", "user") for role in INSTRUCTIONS}
    return RoleOrder(
        refused=frozenset(pair for pair, is_taken in taken.items() if not is_taken),
        needs_last_user=has_loops and not shows(printed, "system", *_LOOP, may_move=1),
        hides_lone_instructions=not shows(printed, "system"),
        needs_user=has_loops and not shows(printed, "assistant", "tool"),
        needs_user_before_calls=has_loops and not shows(printed, "assistant", "tool", "assistant", "user"),
    )
