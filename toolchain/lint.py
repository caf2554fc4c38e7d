"""Check the format, the lint rules and the types of some files, or of all that git knows or does not ignore.

Usage: lint.py TOOLCHAIN [--format] [FILE...]

clang-tidy takes seconds a file, so a pass is remembered, under a hash of all that could change the outcome.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLCHAIN = Path(sys.argv[1])
TOOLS = TOOLCHAIN / "lint/bin"
PASSED = TOOLCHAIN.parent / "lint"
INCLUDE_FOLDERS = [ROOT / "src", ROOT / "tests", ROOT / "include"]
MINGW = TOOLCHAIN / "windows-x86_64"
# With clang-tidy's options for each. A file is checked as the last of these that has it compiles it.
BUILDS = {
    "build-web": [
        f"--extra-arg={option}"
        for sysroot in TOOLCHAIN.glob("web/lib/emscripten-*/cache/sysroot")
        for option in (
            "--target=wasm64-unknown-emscripten",
            f"--sysroot={sysroot}",
            f"-isystem{sysroot}/include/compat",
        )
    ]
    + ["--removed-arg=-sMEMORY64"],
    "build-windows-x86_64": [
        f"--extra-arg=-isystem{folder}"
        for pattern in ("lib/gcc/*mingw32/*/include/c++", "lib/gcc/*mingw32/*/include/c++/*mingw32")
        for folder in MINGW.glob(pattern)
    ]
    + [f"--extra-arg=-idirafter{MINGW}/x86_64-w64-mingw32/sysroot/usr/include"],
    "build": [],
}
SHELL_SCRIPTS = [ROOT / "dev", ROOT / ".ci/run"]


def project_files() -> list[Path]:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout.split("\0")
    return [ROOT / name for name in names if (ROOT / name).is_file()]


def passes(tool: str, options: list[str], files: list[Path]) -> bool:
    if not files:
        return True
    with_node = os.environ | {"PATH": f"{os.environ['PATH']}:{TOOLS}", "CONDA_PREFIX": str(TOOLS.parent)}
    done = subprocess.run([TOOLS / tool, *options, *files], cwd=ROOT, env=with_node, capture_output=True, text=True)
    if done.returncode != 0:
        print(done.stdout + re.sub(r"\d+ warnings? generated.\n", "", done.stderr), end="", flush=True)
    return done.returncode == 0


@cache
def included_by(file: Path) -> list[Path]:
    names = re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', file.read_text(), re.MULTILINE)
    return [path for name in names for folder in (file.parent, *INCLUDE_FOLDERS) if (path := folder / name).is_file()]


def with_headers(source: Path) -> set[Path]:
    found: set[Path] = set()
    pending = [source]
    while pending:
        if (file := pending.pop()) not in found:
            found.add(file)
            pending += included_by(file)
    return found


def tidy_passes(source: Path, build: str, command: str) -> bool:
    settings = [ROOT / ".clang-tidy", ROOT / "toolchain/lint.yml", ROOT / "toolchain/build.yml"]
    key = hashlib.sha256(command.replace(str(ROOT), "").encode())
    for file in settings + sorted(with_headers(source)):
        key.update(file.read_bytes())
    stamp = PASSED / key.hexdigest()
    options = ["--quiet", "-p", build, "--extra-arg=-Wno-unknown-warning-option", *BUILDS[build]]
    if not stamp.exists() and passes("clang-tidy", options, [source]):
        stamp.touch()
    return stamp.exists()


def tidy_all_pass(files: list[Path]) -> bool:
    commands = {
        Path(entry["file"]): (build, entry["command"])
        for build in BUILDS
        if (ROOT / build).is_dir()
        for entry in json.loads((ROOT / build / "compile_commands.json").read_text())
        if ROOT in Path(entry["file"]).parents
    }
    sources = {file for file in files if file in commands}
    for file in set(files) - sources:
        # A header is checked through a source that includes it, by preference one that is checked anyway.
        users = [source for source in commands if file in with_headers(source)]
        if users:
            sources.add(min(users, key=lambda user: (user not in sources, user.stem != file.stem)))
        else:
            print(f"dev: this build does not compile {file.relative_to(ROOT)}, so clang-tidy skips it")
    PASSED.mkdir(exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return all(list(pool.map(lambda source: tidy_passes(source, *commands[source]), sorted(sources))))


def main() -> None:
    named = [Path(name).resolve() for name in sys.argv[2:] if name != "--format"]
    for path in named:
        if not path.exists():
            sys.exit(f"dev: error: there is no {path}")
    files = [file for file in project_files() if not named or any(file.is_relative_to(path) for path in named)]
    native = [file for file in files if file.suffix in (".c", ".cpp", ".h")]
    python = [file for file in files if file.suffix == ".py"]
    typed = [file for file in python if not file.is_relative_to(ROOT / "tests")]
    shell = [file for file in files if file.suffix == ".sh" or file in SHELL_SCRIPTS]
    page = [file for file in files if file.suffix in (".js", ".ts", ".css")]
    if "--format" in sys.argv:
        passes("biome", ["check", "--write"], page)
        passes("clang-format", ["-i"], native)
        passes("ruff", ["check", "--select=I", "--fix"], python)
        passes("ruff", ["format"], python)
    results = {
        "clang-format": passes("clang-format", ["--dry-run", "--Werror"], native),
        "shellcheck": passes("shellcheck", ["--external-sources"], shell),
        "ruff format": passes("ruff", ["format", "--diff"], python),
        "ruff": passes("ruff", ["check"], python),
        "mypy": passes("mypy", [f"--python-executable={TOOLCHAIN}/test/bin/python"], typed),
        "biome": passes("biome", ["check", "--error-on-warnings"], page),
        "tsc": passes("tsc", ["--project"], [ROOT / "page"] if page else []),
        "tsc, on web": passes("tsc", ["--project"], [ROOT / "web"] if page else []),
        "clang-tidy": tidy_all_pass(native),
    }
    if failed := [tool for tool, passed in results.items() if not passed]:
        sys.exit(f"dev: error: {', '.join(failed)} found faults")
    print(f"dev: {len(native) + len(python) + len(shell) + len(page)} files pass", file=sys.stderr)


if __name__ == "__main__":
    main()
