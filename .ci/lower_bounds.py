"""Prints pip constraints that hold each requirement in pyproject.toml to its lower bound."""

import itertools
import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
for requirement in itertools.chain(project["dependencies"], *project["optional-dependencies"].values()):
    bound = re.fullmatch(r"([\w-]+)(?:\[.*\])?>=([^,;]+)[^;]*(;.*)?", requirement)
    if bound and bound[1] != "torch":  # the `oracles` extra pins it
        print(f"{bound[1]}=={bound[2]}{bound[3] or ''}")
