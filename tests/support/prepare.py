"""Does ahead of time what the first tests would wait for: the models' download, and compiling the CPU kernels."""

from concurrent.futures import ThreadPoolExecutor

from rankguard.kernels.cpu.library import library
from rankguard.spec.checkpoint.reader import open_checkpoint
from rankguard.spec.settings.schema import Settings
from tests.support.server import REAL_MIXTURE, REAL_MODEL

if __name__ == "__main__":
    with ThreadPoolExecutor(1) as pool:
        fetched = pool.map(
            lambda model: open_checkpoint(Settings(model=model), weights=True), [REAL_MODEL, REAL_MIXTURE]
        )
        library()
        list(fetched)
