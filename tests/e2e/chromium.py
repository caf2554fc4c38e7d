"""Headless Chromium, which reaches nothing but this machine's loopback address."""

import shutil

from harness import missing

# Playwright itself turns off background networking, updates and reports. No name resolves, either.
QUIET = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


def launch_options(*flags):
    return {"executable_path": shutil.which("chromium") or missing("there is no chromium"), "args": [*QUIET, *flags]}
