"""Write each of the tests' templates into the folder that the argument names."""

import sys
from pathlib import Path

TESTS = Path(__file__).parents[1] / "e2e"
sources = (TESTS / "template_snippets.txt").read_text(encoding="utf-8").splitlines()
for number, source in enumerate([*sources, (TESTS / "tools.jinja").read_text(encoding="utf-8")]):
    Path(sys.argv[1], str(number)).write_text(source.replace("⏎", "\n"), encoding="utf-8")
