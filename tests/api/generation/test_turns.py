import pytest

from rankguard.api.generation.turns import fit_turns
from rankguard.api.query import Call, Turn
from rankguard.api.text.parsers.hermes import Calls
from rankguard.api.text.template import ChatTemplates

LOOP = "{%% for m in messages %%}%s{%% endfor %%}"
ANY_ORDER = LOOP % "{{ m.content }}{{ m.tool_calls }}"
DROPS_LATE_SYSTEM = LOOP % "{% if loop.first or m.role != 'system' %}{{ m.content }}{% endif %}"
MOVES_SYSTEM = LOOP % "{% if m.role == 'system' %}{{ m.content }}{% endif %}" + DROPS_LATE_SYSTEM
STRICT = LOOP % (
    "{% if not loop.first and (m.role == 'system' or (loop.previtem.role, m.role) == ('tool', 'user')) %}"
    "{{ raise_exception('out of order') }}{% endif %}{{ m.content }}"
)
ALTERNATES = (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    "{{ raise_exception('out of turn') if (m.role == 'user') != (loop.index0 is even) }}{% endfor %}"
)
ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}


def fitted(letters, template):
    turns = fit_turns([Turn(ROLES[each], each) for each in letters], ChatTemplates({"default": template}, {}, Calls))
    return " ".join(f"{turn.role[0]}:{turn.text.replace(2 * chr(10), '')}" for turn in turns)


@pytest.mark.parametrize(
    ("template", "turns"),
    [
        (ANY_ORDER, "s:dsd u:uu s:s a:aa t:t t:t u:u d:d a:a s:s"),
        (DROPS_LATE_SYSTEM, "s:dsd u:uus a:aa t:t t:t u:ud a:a u:s"),
        (MOVES_SYSTEM, "s:dsd u:uus a:aa t:t t:t u:ud a:a u:s"),
        (ALTERNATES + ANY_ORDER, "s:dsd u:uus a:aa t:t t:tud a:a u:s"),
        (STRICT, "s:dsd u:uus a:aa t:t t:tud a:a u:s"),
    ],
)
def test_no_text_is_lost_or_moved_whatever_order_the_template_demands(template, turns):
    assert fitted("dsduusaattudas", template) == turns


def test_an_assistants_items_are_one_turn():
    f, g = Call("f"), Call("g")
    items = [{"reasoning": "so"}, {"calls": [f]}, {"text": "a"}, {"calls": [g]}]
    turns = [Turn(**{"role": "assistant", "text": ""} | item) for item in items]
    assert fit_turns(turns, ChatTemplates({}, {}, Calls)) == [Turn("assistant", "a", None, "so", [f, g])]
