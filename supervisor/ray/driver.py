"""A process that carries out one call on the Ray cluster, and lives as long as the keeper that it starts.

The front is no Ray driver itself, because Ray takes over a driver's signals, and ends it when the head or its own node
is gone. This process's standard input is a socket to the front. When that closes it exits, and Ray ends its actor.
"""

import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from typing import Any, NoReturn

from msgspec.structs import replace

from rankguard.rpc import keeper
from rankguard.rpc.keeper import Endpoint, FindRoom, Reply, Room, Share, StartKeeper
from rankguard.spec.deployment import DeviceKind
from rankguard.spec.errors import SetupError
from rankguard.supervisor.ray.actor import KeeperActor

CONNECT_SECONDS = 15.0
ROOM_SECONDS = 3.0  # Ray takes a moment to count what a server that has just ended gave back.
START_SECONDS = 60.0
PING_SECONDS, PINGS_AT_ONCE = 2.0, 64
RESOURCES = {"cpu": "CPU", "cuda": "GPU"}
START_HINT = "run `ray start --head` here, or `ray start --address=HEAD:6379` to join one"


def divide(ranks: int, free: list[int], device: DeviceKind) -> list[int]:
    """Returns each node's ranks. GPU ranks fill a node first, for its fast links. CPU ranks spread, for cores."""
    counts = [0] * len(free)
    for _ in range(ranks):
        with_room = [node for node, count in enumerate(counts) if count < free[node]]
        counts[with_room[0] if device == "cuda" else min(with_room, key=counts.__getitem__)] += 1
    return counts


class Driver:
    def __init__(self, front: socket.socket) -> None:
        self._front = front
        self._actor: Any = None  # Ray ends an actor that nobody holds.

    def carry_out(self, call: FindRoom | StartKeeper) -> None:
        try:
            self._connect()
            self._answer(self._find_room(call) if isinstance(call, FindRoom) else self._start_keeper(call))
        except SetupError as error:
            self._answer(failure=str(error))
        except Exception as error:
            self._answer(failure=f"Ray failed: {_last_line(error)}")

    def _answer(self, result: Room | Endpoint | None = None, failure: str = "") -> None:
        keeper.send(self._front, Reply.of(0, result, failure))

    def _connect(self) -> None:
        import ray

        # Left alone, Ray tries a dead address for minutes.
        where = os.environ.get("RAY_ADDRESS") or "the address of its last start"
        silence = f"no Ray cluster answers at {where}: {START_HINT}"
        deadline = threading.Timer(CONNECT_SECONDS, self._answer, [None, silence])
        deadline.start()
        try:
            ray.init(address="auto", log_to_driver=False)
        except ray.exceptions.AuthenticationError:
            raise SetupError("Ray wants the cluster's token, in RAY_AUTH_TOKEN or ~/.ray/auth_token") from None
        except ConnectionError:
            raise SetupError(f"no Ray cluster is running on this host: {START_HINT}") from None
        finally:
            deadline.cancel()

    def _find_room(self, call: FindRoom) -> Room:
        import ray

        device = call.device if call.device != "auto" else "cuda" if ray.cluster_resources().get("GPU") else "cpu"
        resource, front_address = RESOURCES[device], ray.util.get_node_ip_address()
        deadline = time.monotonic() + ROOM_SECONDS
        while True:
            nodes = sorted(_free_nodes(resource), key=lambda node: (node.address != front_address, -node.ranks))
            free = [node.ranks for node in nodes]
            if sum(free) >= call.ranks:
                counts = zip(nodes, divide(call.ranks, free, device), strict=True)
                return Room(device, front_address, [replace(node, ranks=ranks) for node, ranks in counts if ranks])
            if time.monotonic() > deadline:
                raise SetupError(
                    f"--tensor-parallel-size {call.ranks} needs as many {resource}s, "
                    f"and the Ray cluster has {sum(free)} free (see `ray status`)"
                )
            time.sleep(0.1)

    def _start_keeper(self, call: StartKeeper) -> Endpoint:
        import ray

        taken = [node["NodeID"] for node in ray.nodes() if node["NodeManagerAddress"] in call.taken]
        node = call.node_id or (f"!in({','.join(taken)})" if taken else None)
        on_cards = call.config.device == "cuda"
        options = {
            "num_cpus": 0 if on_cards else call.ranks,
            "num_gpus": call.ranks if on_cards else 0,
            "label_selector": {"ray.io/node-id": node} if node else {},
            # Ray lowers its workers' priority, which the ranks would inherit, and only root could raise again.
            "runtime_env": {"env_vars": {"RAY_worker_niceness": "0"}},
        }
        self._actor = ray.remote(KeeperActor).options(**options).remote()
        started: Endpoint | str = ray.get(
            self._actor.start.remote(call.config), timeout=START_SECONDS if call.node_id else None
        )
        if isinstance(started, str):
            raise SetupError(started)
        return started


def _free_nodes(resource: str) -> list[Share]:
    """The ranks that each host has room for. If nodes share an address, the one with most room counts."""
    import ray
    from ray._private.state import available_resources_per_node  # Marked as a developer API.

    free = {node_id: int(amounts.get(resource, 0)) for node_id, amounts in available_resources_per_node().items()}
    listed = [node for node in ray.nodes() if node["Alive"] and free.get(node["NodeID"])]
    with ThreadPoolExecutor(PINGS_AT_ONCE) as pool:
        nodes = compress(listed, pool.map(_is_reachable, listed))
    shares = [Share(node["NodeID"], node["NodeManagerAddress"], free[node["NodeID"]]) for node in nodes]
    return list({share.address: share for share in sorted(shares, key=lambda share: share.ranks)}.values())


def _is_reachable(node: dict[str, Any]) -> bool:
    """Ray lists a dead node as alive until several of its health checks have failed."""
    try:
        socket.create_connection((node["NodeManagerAddress"], node["NodeManagerPort"]), PING_SECONDS).close()
    except OSError:
        return False
    return True


def _last_line(error: Exception) -> str:
    """Ray's errors hold a remote traceback, whose last line names the cause."""
    return str(error).strip().rpartition("\n")[2] or type(error).__name__


def main() -> NoReturn:
    signal.pthread_sigmask(signal.SIG_BLOCK, keeper.STOP_SIGNALS)
    front = socket.socket(fileno=os.dup(0))
    driver = Driver(front)  # The driver holds the actor, so it must outlive its thread.
    try:
        call, _ = keeper.receive(front)
        threading.Thread(target=driver.carry_out, args=[call], daemon=True).start()
        keeper.receive(front)
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
