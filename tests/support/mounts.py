"""A server with a /dev/shm of its own, since every program on the machine writes to the real one."""

import shlex
import subprocess

import pytest

from tests.support.server import COMMAND


def with_dev_shm(*source):
    """The command for such a server. `source` is what `mount` takes before the mount point."""
    script = f'mount {shlex.join(map(str, source))} /dev/shm && exec "$@"'
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "-"]
    if subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces are not allowed here")
    return [*wrapper, *COMMAND]
