import asyncio

from rankguard.rpc.channel import Hub, Line
from rankguard.rpc.messages import Heartbeat, Step


def test_a_rank_that_is_faster_than_the_front_does_not_starve_the_event_loop():
    async def steps_in_one_turn():
        hub, loop = Hub(None), asyncio.get_running_loop()
        line = Line(hub.endpoints.steps, hub.endpoints, 1, 0)
        heard, next_turn = [], loop.create_future()

        def answer_before_returning(message):
            if not heard:
                loop.call_soon(lambda: next_turn.set_result(len(heard)))
            heard.append(message)
            if len(heard) < 50:
                hub.send([0], Step(1, len(heard), [], []))
                line.receive()
                line.send(message)
                assert hub._steps.poll(60_000)

        hub.listeners[1] = answer_before_returning
        line.send(Heartbeat(1, 0, 0, 0.0))
        try:
            return await next_turn
        finally:
            hub.close()
            line._socket.close()

    assert asyncio.run(steps_in_one_turn()) == 1
