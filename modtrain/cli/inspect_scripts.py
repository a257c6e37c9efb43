"""`modtrain inspect` for scripts."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

from ..alias.scripts import absent_names


def found_at(given: str) -> list[Path]:
    """The script of this name, or those in this folder. Hidden folders and environments are not."""
    if given.endswith(".py") and not os.path.isdir(given):
        return [Path(given)]
    scripts: list[Path] = []
    for folder, inner, names in () if os.path.exists(f"{given}-symbol.json") else os.walk(given):
        inner[:] = sorted(
            n for n in inner if n[0] != "." and not Path(folder, n, "pyvenv.cfg").exists()
        )
        scripts += [Path(folder, name) for name in sorted(names) if name.endswith(".py")]
    return scripts


def report(scripts: Sequence[Path]) -> int:
    names, unread = set(), 0
    for path in scripts:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Of the script's own escapes.
                uses = absent_names(path.read_bytes(), str(path))
        except (SyntaxError, ValueError) as error:
            line, cause = getattr(error, "lineno", None) or 1, getattr(error, "msg", error)
            print(f"{path}:{line}: not read, as it is not Python 3: {cause}")
            unread += 1
            continue
        for line, name in uses:
            print(f"{path}:{line}: {name}")
            names.add(name)
    lacking = f"{len(names)} name(s) that modtrain lacks; see docs/migrating.md"
    verdict = lacking if names else "nothing that modtrain lacks"
    print(f"{len(scripts) - unread} script(s) use {verdict}")
    return 1 if names else 2 if unread else 0
