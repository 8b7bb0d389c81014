"""What the recovery state machine is told, and what it can order. A group is known by its epoch, a serial number."""

from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from rankguard.scheduler.request import Request, RequestError
from rankguard.scheduler.scheduler import Plan
from rankguard.spec.deployment import Deployment
from rankguard.spec.kernel_choices import SmallAllReduce
from rankguard.supervisor.cluster import Device, Placement
from rankguard.supervisor.detection import Verdict
from rankguard.supervisor.telemetry.status import EventKind, RecoveryKind


class Tick(Struct):
    idle: bool  # No client has a request.


class Placed(Struct):
    placement: Placement | str  # Text says why the model fits nowhere.


class GroupReady(Struct):
    epoch: int
    num_blocks: int
    kept_cache: bool
    files_checksums: Mapping[str, int | None]  # By host. None where its ranks read different versions of the files.
    small_all_reduce: SmallAllReduce | None = None  # What the group chose, if it was asked to.


class GroupFailed(Struct):
    epoch: int
    verdict: Verdict


class Fenced(Struct, kw_only=True):
    """No rank of the group can write any more, but for those on the devices in `survivors`."""

    epoch: int
    verdict: Verdict | None  # None for a healthy group that was no longer wanted.
    found_at: float
    lost: Sequence[Plan] = ()  # The steps that were in flight, oldest first.
    survivors: Mapping[Device, str] = {}
    stacks: Mapping[int, str] = {}
    crashed_wildly: bool = False  # A rank may have written anywhere, even after the verdict.


class Committed(Struct):
    plan: Plan


class ControlPassed(Struct):
    pass


class Examined(Struct):
    device: Device
    problem: str | None
    ranks_that_fit: int = 0  # With this device back.


Event = Tick | Placed | GroupReady | GroupFailed | Fenced | Committed | ControlPassed | Examined


class Place(Struct):
    """Lets go of the kept memory, and fits the model onto these devices."""

    devices: list[Device]


class StartGroup(Struct):
    epoch: int
    placement: Placement


class Activate(Struct):
    epoch: int
    kind: RecoveryKind
    empty_cache: Deployment | None  # Set when the group does not have the cache that earlier groups wrote.


class FenceGroup(Struct):
    """Rolls back the group's steps, records the evidence, and kills its ranks."""

    epoch: int
    verdict: Verdict | None = None


class RecordIncident(Struct):
    fenced: Fenced


class Replay(Struct):
    """Drops every cached prefix and these requests' caches, so that their tokens are computed again."""

    requests: Collection[Request] | None = None  # None is all.


class FailRequests(Struct):
    error: RequestError
    requests: Collection[Request] | None = None  # None is all.


class Convict(Struct):
    """Fails a request as the cause of the incidents that it died in."""

    request: Request
    error: RequestError


class SetAside(Struct):
    device: Device
    reason: str


class Examine(Struct):
    """Surveys a device that is set aside, and runs the control on it in a group of its own."""

    device: Device
    epoch: int


class Log(Struct):
    level: int
    text: str
    kind: EventKind | None = None  # With one, it is an event in `/status` too.


class Exit(Struct):
    """Fails every request, and ends the server with an error."""

    reason: str


Action = (
    Place
    | StartGroup
    | Activate
    | FenceGroup
    | RecordIncident
    | Replay
    | FailRequests
    | Convict
    | SetAside
    | Examine
    | Log
    | Exit
)
