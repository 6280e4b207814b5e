import difflib
import re
from pathlib import Path

from tests.support.running import output_of, search_path, start_python

HERE = Path(__file__).parent
PINNED = (HERE / "api.txt").read_text("utf-8")


def test_the_public_names_and_signatures_are_the_pinned_ones(tmp_path):
    output_of(start_python(HERE / "api.py", tmp_path / "api.txt", PYTHONPATH=search_path(HERE.parents[1])))
    found = (tmp_path / "api.txt").read_text("utf-8")
    changes = "\n".join(difflib.unified_diff(PINNED.splitlines(), found.splitlines(), "pinned", "found", lineterm=""))
    assert not changes, f"If docs/compatibility.md allows this change, run `make api`.\n{changes}"


def test_the_manual_has_every_flag_and_environment_variable():
    manual = "".join(page.read_text("utf-8") for page in (HERE.parents[1] / "docs").glob("*.md"))
    names = re.findall(r"^(?:--|KERNELPY_)\S+", PINNED, re.MULTILINE)
    assert names and [name for name in names if name not in manual] == []
