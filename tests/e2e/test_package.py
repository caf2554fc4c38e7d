"""The archive of `./dev package`, unpacked far from the checkout and run with an empty environment."""

import json
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from harness import ROOT, missing

SYSTEM_LOADERS = {"vulkan": "libvulkan.so.1", "opencl": "libOpenCL.so.1"}
BACK_ENDS_OF = {"vulkan": {"vulkan", "kompute", "webgpu"}, "opencl": {"opencl"}}


def run(*command: str | Path, **variables: str) -> subprocess.CompletedProcess[str]:
    """With no environment variable but those given."""
    done = subprocess.run(command, env=variables, cwd="/", capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done


def binaries(folder: Path) -> list[Path]:
    return [folder / "bin/millrace", *folder.glob("lib/**/*.so*")]


def binutil(name: str, *arguments: str | Path) -> str:
    return subprocess.check_output([f"x86_64-conda-linux-gnu-{name}", *arguments], text=True)


def back_ends(listing: str) -> set[str]:
    return {device["backend"] for device in json.loads(listing)}


def need_system_driver(api: str) -> None:
    manifests = {"vulkan": ["usr/share/vulkan/icd.d/*", "etc/vulkan/icd.d/*"], "opencl": ["etc/OpenCL/vendors/*"]}
    has_driver = any(any(Path("/").glob(pattern)) for pattern in manifests[api])
    if not has_driver or SYSTEM_LOADERS[api] not in run("/sbin/ldconfig", "-p").stdout:
        missing(f"the system has no {api} loader and driver")


@pytest.fixture(scope="module")
def archive(tmp_path_factory: pytest.TempPathFactory) -> Path:
    # The lightest compression, for speed. The size limit holds all the more at the default.
    command = [str(ROOT / "dev"), "package", "--level", "0", "--output", str(tmp_path_factory.mktemp("dist"))]
    return Path(subprocess.check_output(command, text=True).strip())


@pytest.fixture(scope="module")
def package(archive: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("moved") / "a földer"
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    (top,) = folder.iterdir()
    return top


def test_the_archive_is_small_and_named_for_its_version(archive: Path, package: Path) -> None:
    version = run(package / "bin/millrace", "--version").stdout.split()[-1]
    assert archive.name == f"millrace-{version}-linux-x86_64.tar.xz"
    assert archive.stat().st_size < 40_000_000


def test_nothing_is_loaded_from_the_toolchain_or_the_checkout(package: Path) -> None:
    for binary in binaries(package):
        for name, place in re.findall(r"(\S+) => (.*?)(?: \(0x\w+\))?$", run("/usr/bin/ldd", binary).stdout, re.M):
            if name.startswith("libmillrace"):
                assert Path(place).resolve().is_relative_to(package), f"{binary.name}: {name}"
            elif name not in SYSTEM_LOADERS.values():
                assert place.startswith(("/lib", "/usr/lib")), f"{binary.name}: {name}"


def test_no_bundled_library_can_stand_in_for_one_that_a_driver_needs(package: Path) -> None:
    for binary in binaries(package):
        assert binary.name.startswith(("millrace", "libmillrace", "driver-"))
        dynamic = binutil("readelf", "--dynamic", binary)
        assert all(name.startswith("libmillrace") for name in re.findall(r"soname: \[(.*)\]", dynamic))
        assert "(RPATH)" not in dynamic


def test_our_cpp_runtime_is_static_and_hidden(package: Path) -> None:
    ours = [binary for binary in binaries(package) if not binary.name.startswith("libmillrace-")]
    assert len(ours) >= 5
    for binary in ours:
        assert "libstdc++" not in binutil("readelf", "--dynamic", binary), binary.name
        exported = binutil("nm", "--dynamic", "--defined-only", "--just-symbols", binary).split()
        # A program also holds the variables of C libraries that it uses, such as stderr.
        copied = re.findall(r"R_X86_64_COPY +\w+ (\S+)", binutil("readelf", "--relocs", "--wide", binary))
        assert [name for name in exported if not name.startswith("millrace_") and name not in copied] == []


def test_each_bundled_package_has_its_licence(package: Path) -> None:
    folder = package / "share/doc/millrace/licenses"
    listed = {line.split()[0] for line in (folder / "INDEX").read_text().splitlines()}
    assert listed >= {"kompute", "libcurl", "libhwy", "openssl", "wgpu-native"}
    assert all(any((folder / name).iterdir()) for name in listed)
    assert (folder.parent / "LICENSE").is_file()


def test_it_has_the_configuration_for_replicas(package: Path) -> None:
    assert (package / "share/millrace/nginx.conf").read_text() == (ROOT / "deploy/nginx.conf").read_text()


@pytest.mark.parametrize("api", SYSTEM_LOADERS)
def test_it_lists_the_devices_of_the_system(package: Path, api: str) -> None:
    need_system_driver(api)
    assert back_ends(run(package / "bin/millrace", "devices", "--json").stdout) >= BACK_ENDS_OF[api] | {"cpu"}


@pytest.mark.parametrize(("broken", "other"), [("vulkan", "opencl"), ("opencl", "vulkan")])
def test_without_one_loader_it_says_why_and_the_rest_work(
    package: Path, tmp_path: Path, broken: str, other: str
) -> None:
    need_system_driver(other)
    (tmp_path / SYSTEM_LOADERS[broken]).touch()  # is found first, and cannot be loaded
    done = run(package / "bin/millrace", "devices", "--json", LD_LIBRARY_PATH=str(tmp_path))
    assert back_ends(done.stdout) == BACK_ENDS_OF[other] | {"cpu"}
    for back_end in BACK_ENDS_OF[broken]:
        assert re.search(rf"{back_end} is absent: .*{SYSTEM_LOADERS[broken]}", done.stderr)


@pytest.mark.parametrize("name", ["cpu", "vulkan0"])
def test_it_runs_a_real_model(package: Path, smollm2: str, name: str) -> None:
    if name != "cpu":
        need_system_driver("vulkan")
    prompt = "What is the capital of France?"
    command = ["run", smollm2, "-p", prompt, "--temp", "0", "-n", "10", "-c", "256", "--device", name]
    # Only so that it finds the model that is already there.
    places = {key: os.environ[key] for key in ("HOME", "HF_HOME", "XDG_CACHE_HOME") if key in os.environ}
    assert "Paris" in run(package / "bin/millrace", *command, **places).stdout


def assert_example_answers(program: Path, model: str) -> None:
    assert "Paris" in subprocess.check_output([program, model, "What is the capital of France?", "cpu"], text=True)


def build_example(source: Path, folder: Path, *options: str, target: str = "chat") -> None:
    subprocess.run(["cmake", "-S", source, "-B", folder, "-G", "Ninja", *options], check=True)
    subprocess.run(["cmake", "--build", folder, "--target", target], check=True)


def test_the_example_builds_with_find_package(package: Path, smollm2: str, tmp_path: Path) -> None:
    example = package / "share/doc/millrace/examples/chat"
    build_example(example, tmp_path, f"-DCMAKE_PREFIX_PATH={package}", "-DCMAKE_C_FLAGS=-std=c99 -pedantic -Werror")
    assert_example_answers(tmp_path / "chat", smollm2)


def test_the_example_of_0_1_1_builds_unchanged(package: Path, smollm2: str, tmp_path: Path) -> None:
    """`example-0.1.1/` is examples/chat as that release had it. Never edit it."""
    build_example(Path(__file__).with_name("example-0.1.1"), tmp_path, f"-DCMAKE_PREFIX_PATH={package}")
    assert_example_answers(tmp_path / "chat", smollm2)


def test_the_example_builds_with_pkg_config(package: Path, smollm2: str, tmp_path: Path) -> None:
    program = shutil.which("pkg-config") or missing("there is no pkg-config")
    (tmp_path / "sdk").symlink_to(package)  # Not every pkg-config can write a path with a space.
    flags = run(program, "--cflags", "--libs", "millrace", PKG_CONFIG_PATH=str(tmp_path / "sdk/lib/pkgconfig")).stdout
    subprocess.run(
        [os.environ["CC"], ROOT / "examples/chat/chat.c", *flags.split(), "-o", tmp_path / "chat"], check=True
    )
    assert_example_answers(tmp_path / "chat", smollm2)


def test_the_library_exports_its_header_and_nothing_else(package: Path) -> None:
    declared = re.findall(
        r"^MILLRACE_API [^(]*?(millrace_\w+)\(", (package / "include/millrace/millrace.h").read_text(), re.M
    )
    exported = binutil("nm", "--dynamic", "--defined-only", "--just-symbols", package / "lib/libmillrace.so").split()
    assert sorted(exported) == sorted(declared)


def test_the_example_builds_with_fetch_content(smollm2: str, tmp_path: Path) -> None:
    """Linking compiles the whole library afresh, so it is left to MILLRACE_SLOW_TESTS=1."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    commit = subprocess.check_output(["git", "-C", ROOT, "rev-parse", "HEAD"], text=True).strip()
    whole = os.environ.get("MILLRACE_SLOW_TESTS") == "1"
    options = [f"-DMILLRACE_GIT={ROOT.as_uri()}", f"-DMILLRACE_TAG={commit}"]
    build_example(
        ROOT / "examples/chat", tmp_path, *options, target="chat" if whole else "CMakeFiles/chat.dir/chat.c.o"
    )
    if whole:
        assert_example_answers(tmp_path / "chat", smollm2)
