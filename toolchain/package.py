"""Write dist/millrace-VERSION-TARGET, and its archive, from what is built."""

import argparse
import re
import shutil
import tarfile
import zipfile
from pathlib import Path

from package_libraries import bundle_for_linux, bundle_for_windows
from package_licences import copy_licences
from package_target import NATIVE, ROOT, TRIPLES, Target, output_of
from package_web import stage_for_web


def write_tar(stage: Path, level: int) -> Path:
    def owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid = member.gid = 0
        member.uname = member.gname = "root"
        return member

    archive = stage.with_name(f"{stage.name}.tar.xz")
    partial = stage.with_name(f"{stage.name}.partial")
    with tarfile.open(partial, "w:xz", preset=level) as tar:  # type: ignore[call-overload]
        tar.add(stage, stage.name, filter=owned_by_root)
    return partial.replace(archive)


def write_zip(stage: Path, level: int) -> Path:
    partial = stage.with_name(f"{stage.name}.partial")
    with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=level, strict_timestamps=False) as archive:
        for path in sorted(stage.rglob("*")):
            archive.write(path, path.relative_to(stage.parent))
    return partial.replace(stage.with_name(f"{stage.name}.zip"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev package", description="Write the package.")
    parser.add_argument("toolchain", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--target", choices=[*TRIPLES, "web"], default=NATIVE)
    parser.add_argument("--folder", action="store_true", help="write only the folder, not the archive")
    parser.add_argument("--level", type=int, choices=range(10), default=6, help="of compression")
    parser.add_argument("--output", type=Path, default=ROOT / "dist", help="where to write (default: dist/)")
    options = parser.parse_args()

    target = Target(options.target, options.toolchain)
    version = re.findall(r"CMAKE_PROJECT_VERSION:STATIC=(.*)", (target.build / "CMakeCache.txt").read_text())[0]
    stage = options.output.resolve() / f"millrace-{version}-{target.name}"
    shutil.rmtree(stage, ignore_errors=True)
    if target.name == "web":
        stage_for_web(stage, target)
    else:
        output_of("cmake", "--install", target.build, "--prefix", stage)
        copy_licences(stage, target, (bundle_for_windows if target.is_windows else bundle_for_linux)(stage, target))
    write_archive = write_tar if target.name.startswith("linux") else write_zip
    print(stage if options.folder else write_archive(stage, options.level))


if __name__ == "__main__":
    main()
