"""The chip that the kernels are compiled for."""

from dataclasses import dataclass
from typing import Any

from llvmlite import binding

from rankguard.spec.errors import SetupError


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    lanes: int  # float32 values in a vector.
    registers: int

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith("aarch64")

    def machine(self) -> Any:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        return binding.Target.from_triple(self.triple).create_target_machine(
            cpu=self.cpu, features=self.features, opt=3, reloc="pic", codemodel="small"
        )


def host() -> Target:
    triple, features = binding.get_process_triple(), binding.get_host_cpu_features()
    if triple.startswith("aarch64"):
        lanes, registers = 4, 32
    elif features.get("avx512f"):
        lanes, registers = 16, 32
    elif features.get("f16c"):
        lanes, registers = 8, 16
    else:
        raise SetupError("--device cpu needs 64-bit Arm, or x86-64 with AVX and F16C; a virtual machine may hide them")
    return Target(triple, binding.get_host_cpu_name(), features.flatten(), lanes, registers)


# The compiled sources read this once, on import, so another target needs another process.
TARGET = host()
