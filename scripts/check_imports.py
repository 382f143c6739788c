"""Fails if a crate's top-level modules import each other in a circle. Test code does not count.

check_imports.py CRATE/src...
"""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = "(the crate's root)"
TEST_NAME = re.compile(r"(\w+_)?tests|testing")
COMMENT_OR_STRING = re.compile(r'//.*|r(#+)"(?s:.*?)"\1|\'\\?"\'|"(?s:\\.|[^"\\])*"')
TEST_MODULE = re.compile(r"^#\[cfg\(test\)\]\nmod \w+( \{$.*?^\}|;)", re.MULTILINE | re.DOTALL)
DECLARATION = re.compile(r"^(?:pub(?:\(\w+\))? )?(?:use (\w+)([^;]*)|mod \w+);", re.MULTILINE)


def code_of(path: Path) -> str:
    return TEST_MODULE.sub("", COMMENT_OR_STRING.sub("", path.read_text()))


def names_after(prefix: str, code: str) -> Iterator[str]:
    """The first name of each path that follows `prefix`: `a` and `c` in `prefix{a::{b}, c}`."""
    for found in re.finditer(rf"(?<![\w:]){prefix}(?=[\w{{])", code):
        depth, is_first = 0, True
        for token in re.finditer(r"\w+|[{},]", code[found.end() :]):
            depth += {"{": 1, "}": -1}.get(token[0], 0)
            if token[0] in "{},":
                is_first = depth == 1 and token[0] != "}"
            elif is_first:
                is_first = False
                yield token[0]
            if depth == 0:
                break


def imports(source: Path) -> dict[str, set[str]]:
    root = next(path for path in (source / "lib.rs", source / "main.rs") if path.exists())
    files = {path: path.relative_to(source).with_suffix("").parts for path in source.rglob("*.rs")}
    files = {path: parts for path, parts in files.items() if not any(map(TEST_NAME.fullmatch, parts))}
    del files[root]
    graph: dict[str, set[str]] = {parts[0]: set() for parts in files.values()}

    # A name that the root only passes on belongs to where it came from.
    homes, root_code = {module: module for module in graph}, code_of(root)
    for origin, rest in DECLARATION.findall(root_code):
        homes |= {name: origin for name in re.findall(r"(\w+)\s*(?:[,}]|$)", rest) if name not in graph}
    used = re.findall(r"\b[A-Z]\w*|\b\w+(?=::|\()", DECLARATION.sub("", root_code))
    graph[ROOT] = {homes[name] for name in used if name in homes}

    for path, parts in files.items():
        up_to_root = "super::" * (len(parts) - (parts[-1] == "mod"))
        code = code_of(path)
        names = [*names_after("crate::", code), *names_after(up_to_root, code)]
        graph[parts[0]] |= {homes.get(name, ROOT) for name in names} - {parts[0]}
    return graph


def circle_in(source: Path) -> list[str]:
    try:
        graphlib.TopologicalSorter(imports(source)).prepare()
    except graphlib.CycleError as error:
        return list(reversed(error.args[1]))
    return []


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    circles = {source: circle_in(Path(source)) for source in sys.argv[1:]}
    problems = [f"{source}: {' imports '.join(circle)}" for source, circle in circles.items() if circle]
    sys.exit("\n".join(problems) or 0)
