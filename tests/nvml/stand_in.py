"""Builds the stand-in for NVML's library, and drives it."""

import subprocess
from pathlib import Path

HEALTHY = {"name": "Stand-in card", "temperature": 40, "clock": 1980, "reasons": 0, "corrected": 0, "uncorrected": 0}


def build(folder):
    source = Path(__file__).with_name("stand_in.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-Wall", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


class Cards:
    """Writes the files that stand_in.c answers from."""

    def __init__(self, folder):
        self.folder = folder
        self.set(".", init=0)

    def add(self, uuid, **answers):
        self.set(uuid, **HEALTHY | {"xids": ""} | answers)

    def set(self, uuid, **answers):
        (folder := self.folder / uuid).mkdir(exist_ok=True)
        for name, answer in answers.items():
            if answer is not None:
                (folder / "draft").write_text(str(answer))
                (folder / "draft").replace(folder / name)

    def raise_xids(self, uuid, *codes, instance=0xFFFFFFFF):
        with (self.folder / uuid / "xids").open("a") as file:
            file.write("".join(f"{code} {instance}\n" for code in codes))
