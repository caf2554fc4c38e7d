"""The archive for Linux on ARM64, under QEMU."""

import filecmp

import numpy as np
import pytest
from emulated import TOOLCHAIN, launcher, need_program, unpacked
from serving import twin

pytestmark = pytest.mark.ports

# The oldest of ARM's cores that has each instruction set.
CORES = {"baseline": "cortex-a53", "dotprod": "neoverse-n1", "i8mm": "max,sve=off"}


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    need_program("qemu-aarch64")
    return unpacked("linux-aarch64", tmp_path_factory.mktemp("arm"))


@pytest.fixture(params=CORES)
def arm(request, package, tmp_path):
    system = TOOLCHAIN / "linux-aarch64/aarch64-conda-linux-gnu/sysroot"
    # The system is the compiler's C library, and libgcc. All else must come from the package.
    (tmp_path / "libgcc_s.so.1").symlink_to(TOOLCHAIN / "linux-aarch64-libraries/lib/libgcc_s.so.1")
    libraries = f"LD_LIBRARY_PATH={system}/lib64:{tmp_path}"
    emulator = ("qemu-aarch64", "-cpu", CORES[request.param], "-L", system, "-E", libraries)
    return launcher(tmp_path / "millrace", *emulator, package / "bin/millrace")


def test_every_operator_passes(arm):
    arm("check", "--device", "cpu")


@pytest.mark.parametrize("mix", ["Q4_K_M", "IQ4_XS", "Q5_1"])
def test_it_quantises_to_the_bytes_of_this_machine(millrace, arm, tmp_path, mix):
    source = twin(tmp_path)
    millrace("quantize", source, tmp_path / "here.gguf", mix)
    arm("quantize", source, tmp_path / "arm.gguf", mix)
    assert filecmp.cmp(tmp_path / "here.gguf", tmp_path / "arm.gguf", shallow=False)


@pytest.mark.smoke
def test_the_logits_are_those_of_this_machine(millrace, arm, tmp_path):
    millrace("quantize", twin(tmp_path), tmp_path / "q8.gguf", "Q8_0")
    (tmp_path / "tokens").write_text(" ".join(map(str, range(40, 65))))
    logits = []
    for program in (millrace, arm):
        program("logits", tmp_path / "q8.gguf", "--tokens", tmp_path / "tokens", "-o", tmp_path / "out.npy", "-ngl", 0)
        logits.append(np.load(tmp_path / "out.npy"))
    assert np.linalg.norm(logits[1] - logits[0]) < 0.01 * np.linalg.norm(logits[0])


@pytest.mark.smoke
def test_it_has_every_back_end_but_webgpu(package):
    modules = {path.stem for path in package.glob("lib/millrace/driver-*")}
    assert modules == {"driver-vulkan", "driver-opencl", "driver-kompute"}
