"""The Dockerfile, the systemd unit and the Kubernetes manifest, each before a checker of its format."""

import configparser
import re
import sys
from pathlib import Path

import pytest
import yaml

from rankguard import __version__
from rankguard.spec.settings.schema import Settings
from tests.support.installs import ROOT, attempt
from tests.tools.support import program

BIN = Path(sys.executable).parent
DOCKERFILE = (ROOT / "Dockerfile").read_text()
UNIT = (ROOT / "configs/systemd/rankguard.service").read_text()
MANIFEST = (ROOT / "configs/kubernetes/rankguard.yaml").read_text()


def problems(command, path, text):
    path.write_text(text)
    ran = attempt(*command, path, cwd=path.parent)
    return ran.returncode, ran.stdout + ran.stderr


@pytest.mark.slow
def test_the_dockerfile_passes_the_linter(tmp_path):
    # Its slow checks would ask a registry for the base image.
    command = [BIN / "tally", "lint", "--no-config", "--slow-checks=off", "--fail-level=warning"]
    status, output = problems(command, tmp_path / "Dockerfile", DOCKERFILE)
    assert status == 0, output
    assert problems(command, tmp_path / "Dockerfile", DOCKERFILE.replace("install -y", "install"))[0] == 1


@pytest.mark.slow
def test_systemd_accepts_the_unit(tmp_path):
    command, path = [program("systemd-analyze"), "verify"], tmp_path / "rankguard.service"
    unit = UNIT.replace("/opt/rankguard/bin", str(BIN))
    assert problems(command, path, unit) == (0, "")  # An unknown key or value is only a warning.
    assert "mixd" in problems(command, path, unit.replace("=mixed", "=mixd"))[1]


@pytest.mark.slow
@pytest.mark.parametrize("version", ["1.33", "1.37"])
def test_the_manifest_fits_kubernetes_schema(tmp_path, version):
    command, path = [BIN / "kubernetes-validate", "--strict", "-k", version], tmp_path / "manifest.yaml"
    status, output = problems(command, path, MANIFEST)
    assert (status, output.count("INFO")) == (0, len(list(yaml.safe_load_all(MANIFEST)))), output
    assert problems(command, path, MANIFEST.replace("failureThreshold", "failureTreshold"))[0] != 0


def test_systemd_lets_the_front_drain_and_outlive_a_rank():
    unit = configparser.ConfigParser()
    unit.read_string(UNIT)
    service = unit["Service"]
    assert (service["KillMode"], service["OOMPolicy"]) == ("mixed", "continue")
    assert int(service["TimeoutStopSec"]) > Settings().drain_timeout


def test_the_manifest_runs_the_dockerfiles_image_with_its_user_and_volume():
    pod = next(yaml.safe_load_all(MANIFEST))["spec"]["template"]["spec"]
    [container] = pod["containers"]
    assert container["image"] == f"rankguard:{__version__}"
    assert f"docker build -t {container['image']} ." in (ROOT / "docs/deploying.md").read_text()
    user, group = map(int, re.search(r"^USER (\d+):(\d+)$", DOCKERFILE, re.MULTILINE).groups())
    assert user != 0 and pod["securityContext"]["fsGroup"] == group
    volume = re.search(r"^VOLUME (.*)", DOCKERFILE, re.MULTILINE)[1]
    assert volume in [mount["mountPath"] for mount in container["volumeMounts"]]
