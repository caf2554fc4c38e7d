"""Lay out the package for the browser: the ES module with its types, and the static page."""

import shutil
from pathlib import Path

from package_licences import copy_conda_licences, copy_page_licences, copy_source_licence
from package_target import ROOT, Target

# What the page shares with the server's.
PAGE_FILES = ["dom.js", "icon.svg", "markdown.js", "style.css"]


def stage_for_web(stage: Path, target: Target) -> None:
    host = target.toolchain / "build"
    libraries = host / "share/millrace-page"
    shutil.copytree(ROOT / "web", stage / "web", ignore=shutil.ignore_patterns("engine.d.ts", "*.json", "*.html"))
    shutil.copy(ROOT / "web/index.html", stage)
    shutil.copy(ROOT / "LICENSE", stage)
    for name in ("engine.js", "engine.wasm"):
        shutil.copy(target.build / "bin" / name, stage / "web")
    (stage / "page").mkdir()
    for file in [*(ROOT / "page" / name for name in PAGE_FILES), *libraries.glob("*.js")]:
        shutil.copy(file, stage / "page")

    folder = stage / "licenses"
    folder.mkdir()
    rows = copy_page_licences(folder, libraries, (next(host.glob("src/kp-*")) / "LICENSE").read_text())
    rows += copy_conda_licences(folder, host, ["libhwy", "nlohmann_json", "spirv-headers", "webgpu-headers"], set())
    rows += copy_conda_licences(folder, target.compiler, ["emscripten"], set())
    rows += [copy_source_licence(folder, target.toolchain / "sources" / name) for name in ("pcre2", "utf8proc")]
    (folder / "INDEX").write_text("".join(sorted(rows)))
