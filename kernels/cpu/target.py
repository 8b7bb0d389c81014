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
    vector_register: str  # The register class's letter in LLVM's inline assembly. Empty if a vector is wider.

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith("aarch64")

    @property
    def has_bfloat16(self) -> bool:
        return "+avx512bf16" in self.features.split(",")

    @property
    def integer_dot(self) -> str:
        """LLVM's name for vpmaddwd at this vector width, or nothing if the chip lacks it."""
        needs = {(8, "+avx2"): "llvm.x86.avx2.pmadd.wd", (16, "+avx512bw"): "llvm.x86.avx512.pmaddw.d.512"}
        return next((needs[self.lanes, each] for each in self.features.split(",") if (self.lanes, each) in needs), "")

    def machine(self) -> Any:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        # Left to itself, LLVM splits VNNI's dot product in two on Intel, which costs a tall tile a third of its rate.
        features = self.features if self.is_arm else f"{self.features},+fast-dpwssd"
        return binding.Target.from_triple(self.triple).create_target_machine(
            cpu=self.cpu, features=features, opt=3, reloc="pic", codemodel="small"
        )


def host() -> Target:
    triple, features = binding.get_process_triple(), binding.get_host_cpu_features()
    if triple.startswith("aarch64"):
        vectors = 4, 32, "w"
    elif features.get("avx512f"):
        vectors = 16, 32, "v"
    elif features.get("f16c"):
        vectors = 8, 16, "x"
    else:
        raise SetupError("--device cpu needs 64-bit Arm, or x86-64 with AVX and F16C; a virtual machine may hide them")
    return Target(triple, binding.get_host_cpu_name(), features.flatten(), *vectors)


# The compiled sources read this once, on import, so another target needs another process.
TARGET = host()
