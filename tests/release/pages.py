"""The README and the pages of the manual, split into prose and fenced blocks."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


def prose(page):
    return _FENCE.sub("", page.read_text("utf-8"))


def python_blocks(page):
    """The text of each, by the number of lines above it."""
    text = page.read_text("utf-8")
    blocks = (match for match in _FENCE.finditer(text) if match[1].startswith("py"))
    return {text.count("\n", 0, match.start(2)): match[2] for match in blocks}
