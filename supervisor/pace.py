"""How long a step may stand still, at the speed of recent steps."""

from rankguard.scheduler.scheduler import Plan
from rankguard.spec.deployment import Deployment

ROWS_PER_WEIGHT_READ = 8  # Reading a matrix costs about as much as multiplying this many rows by it.
SLOWEST_SECONDS_PER_OPERATION = 5e-10  # Assumed until a step has been timed.
TOLERATED_SLOWDOWN = 10
MEMORY = 0.9
CPU_SECONDS_PER_LOGIT = 2e-7  # Sampling has no ticks. With every penalty and a grammar it takes a quarter of this.


class Pace:
    def __init__(self, deployment: Deployment) -> None:
        self._shape = deployment.shape
        self._seconds_per_row = CPU_SECONDS_PER_LOGIT * deployment.shape.vocab * (deployment.device == "cpu")
        self._seconds = self._operations = 0.0

    def stall_seconds(self, plan: Plan, least: float) -> float:
        """Progress counters tick at least once in a layer, and once for the head."""
        rate = self._seconds / self._operations if self._operations else SLOWEST_SECONDS_PER_OPERATION
        return max(least, TOLERATED_SLOWDOWN * rate * max(self._work(plan)), self._seconds_per_row * plan.logit_rows)

    def note_step(self, plan: Plan, seconds: float) -> None:
        layer, head = self._work(plan)
        self._seconds = MEMORY * self._seconds + seconds
        self._operations = MEMORY * self._operations + self._shape.layers * layer + head

    def _work(self, plan: Plan) -> tuple[int, int]:
        """The multiply-adds of one layer, and of the head."""
        shape = self._shape
        width = shape.heads * shape.head_dim
        matrices = shape.hidden * (2 * width + 2 * shape.kv_heads * shape.head_dim + 3 * shape.intermediate)
        layer = (plan.tokens + ROWS_PER_WEIGHT_READ) * matrices + 2 * width * plan.attended
        return layer, (plan.logit_rows + ROWS_PER_WEIGHT_READ) * shape.vocab * shape.hidden
