"""Collect the licences of all that the package holds."""

import json
import re
import shutil
import sys
from pathlib import Path

from package_target import NATIVE, Target

# Compiled into our own files, and so not found by following what they link.
EMBEDDED_PACKAGES = [
    "cli11",
    "cpp-httplib",
    "fmt",
    "libhwy",
    "libstdcxx",
    "libvulkan-headers",
    "nlohmann_json",
    "opencl-headers",
    "spirv-headers",
    "vulkan-memory-allocator",
    "webgpu-headers",
]
MINGW_PACKAGES = ["mingw-w64-ucrt-x86_64-crt-git", "mingw-w64-ucrt-x86_64-winpthreads-git"]
# For each of Debian's source packages that another target builds: its terms, and the file that has them.
SOURCE_LICENCES = {
    "libexif": ("LGPL-2.1-or-later", "COPYING"),
    "pcre2": ("BSD-3-Clause", "LICENCE"),
    "utf8proc": ("MIT", "LICENSE.md"),
}


def copy_page_licences(folder: Path, page: Path, apache: str) -> list[str]:
    """DOMPurify comes with a notice in its first line, and without the text of its licence."""
    notice = (page / "dompurify.js").read_text().partition("\n")[0]
    licences = {
        "marked": ("MIT", (page / "LICENSE.md").read_text()),
        "DOMPurify": ("Apache-2.0", f"{notice}\n\n{apache.partition('APPENDIX')[0]}"),
    }
    versions = dict(re.findall(r"^# (\w+) ([\d.]+),", (page / "page.txt").read_text(), re.MULTILINE))
    for name, (_, text) in licences.items():
        (folder / name).mkdir()
        (folder / name / "LICENSE").write_text(text)
    return [f"{name} {versions[name]}: {terms}\n" for name, (terms, _) in licences.items()]


def copy_conda_licences(folder: Path, prefix: Path, names: list[str], libraries: set[Path]) -> list[str]:
    rows = []
    for path in sorted(prefix.glob("conda-meta/*.json")):
        package = json.loads(path.read_text())
        if package["name"] in names or libraries.intersection(prefix / file for file in package["files"]):
            rows.append(f"{package['name']} {package['version']}: {package['license']}\n")
            for place in ("info/licenses", "share/licenses"):
                if (texts := Path(package["extracted_package_dir"]) / place).is_dir():
                    shutil.copytree(texts, folder / package["name"], dirs_exist_ok=True)
            if not (folder / package["name"]).is_dir():
                sys.exit(f"dev: error: the licence of {package['name']} is missing; delete {prefix} and try again")
    return rows


def copy_source_licence(folder: Path, source: Path) -> str:
    terms, file = SOURCE_LICENCES[source.name]
    (folder / source.name).mkdir()
    shutil.copy(source / file, folder / source.name)
    version = re.findall(r"\((.*?)\)", (source / "debian/changelog").read_text())[0]
    return f"{source.name} {version}: {terms}\n"


def copy_licences(stage: Path, target: Target, libraries: set[Path]) -> None:
    folder = stage / "share/doc/millrace/licenses"
    host = target.toolchain / "build"
    kompute = next(host.glob("src/kp-*"))
    (folder / "kompute").mkdir(parents=True)
    shutil.copy(kompute / "LICENSE", folder / "kompute")
    rows = [f"kompute {kompute.name.removeprefix('kp-')}: Apache-2.0\n"]
    rows += copy_page_licences(folder, host / "share/millrace-page", (kompute / "LICENSE").read_text())
    rows += copy_conda_licences(folder, host, EMBEDDED_PACKAGES, libraries)
    if target.name != NATIVE:
        rows += copy_conda_licences(folder, target.libraries, [], libraries)
        rows += copy_conda_licences(folder, target.compiler, MINGW_PACKAGES, set())
        built = ["libexif", "utf8proc"] if target.is_windows else ["libexif"]
        rows += [copy_source_licence(folder, target.toolchain / "sources" / name) for name in built]
    (folder / "INDEX").write_text("".join(sorted(rows)))
