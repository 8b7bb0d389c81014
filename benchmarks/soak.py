"""Random faults under load, on a tiny model that transformers judges. It fails on any loss or leak.

python -m benchmarks.soak [--faults 2000] [--seed 0]
"""

import argparse
import json
import tempfile

from tests.support.checkpoints import write_checkpoint
from tests.support.soak import soak

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(soak(write_checkpoint(folder), args.faults, args.seed), indent=2))
