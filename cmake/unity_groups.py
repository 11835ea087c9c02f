"""Divides C++ sources into groups that can each be compiled as one unit, and prints a line for each group.

Many sources use the same names in their unnamed namespaces, such as `Programs`. So two sources share a group
only if they are in the same layer, and neither uses a name that is private to the other. This relies on
clang-format's layout, in which a declaration at namespace scope starts in the first column.

The arguments are paths from the repository's root, which must be the current folder.
"""

import functools
import re
import sys
from pathlib import Path
from typing import NamedTuple

# A larger group saves little more, and takes longer to compile again after a change.
LARGEST_GROUP = 12
INCLUDE_ROOTS = ("src", "include", ".")
_COMMENT_OR_LITERAL = re.compile(r"""// (?!namespace$).*|R"\((?s:.*?)\)"|'\\?.'|"(?:\\.|[^"\\])*\"""", re.M)
_UNNAMED_NAMESPACE = re.compile(r"^namespace \{$(.*?)^\}  // namespace$", re.M | re.S)
_DECLARED = re.compile(
    r"^(?!template|static_assert|namespace)[a-zA-Z\[].*?(\w+)(?:\(| ?[{=;\[]| : | final )", re.M
)
_UNQUALIFIED = re.compile(r"(?<![\w.])(?<!->)(?<!std::)\w+")


class Source(NamedTuple):
    path: Path
    private: set[str]
    used: set[str]  # These include the names that its headers declare.
    opened_namespaces: set[str]

    def can_join(self, other: "Source") -> bool:
        if self.path.parts[:2] != other.path.parts[:2] or self.opened_namespaces != other.opened_namespaces:
            return False
        return self.private.isdisjoint(other.used) and other.private.isdisjoint(self.used)


def code_of(path: Path) -> str:
    return _COMMENT_OR_LITERAL.sub("", path.read_text(encoding="utf-8"))


@functools.cache
def declared_by_headers(path: Path) -> set[str]:
    names: set[str] = set()
    for name in re.findall(r'^#include ["<](.*\.hpp)[">]', path.read_text(encoding="utf-8"), re.M):
        for header in filter(Path.is_file, [Path(root, name) for root in INCLUDE_ROOTS]):
            names |= {*_DECLARED.findall(code_of(header)), *declared_by_headers(header)}
    return names


def read(path: Path) -> Source:
    code = code_of(path)
    private = _DECLARED.findall("".join(_UNNAMED_NAMESPACE.findall(code)))
    used = {*_UNQUALIFIED.findall(code), *declared_by_headers(path)}
    return Source(path, set(private), used, set(re.findall(r"using namespace (.*);", code)))


def grouped(sources: list[Source]) -> list[list[Source]]:
    groups: list[list[Source]] = []
    for source in sources:
        for group in groups:
            if len(group) < LARGEST_GROUP and all(map(source.can_join, group)):
                group.append(source)
                break
        else:
            groups.append([source])
    return groups


if __name__ == "__main__":
    for group in grouped([read(Path(each)) for each in sorted(sys.argv[1:])]):
        print(*[each.path for each in group], sep="|")
