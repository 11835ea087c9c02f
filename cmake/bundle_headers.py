"""Packs the device headers, and all that they include, into one file that the library embeds.

With its headers inside it the library needs no CUDA toolkit at run time. The bundle is each header's name,
digest and text, every part ending in a NUL byte. Only our own headers have a digest. It covers those of ours
that the header includes and all of NVIDIA's, so a change to one kernel leaves the others in the cache.
"""

import argparse
import hashlib
import os
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

INCLUDE = re.compile(r'^([ \t]*#[ \t]*include[ \t]*)([<"])([^">\n]+)[">]', re.MULTILINE)
STANDARD_HEADER_MACRO = re.compile(r"(#include )CUDA_STD_HEADER\((\w+)\)")

# Host interfaces and instruction shapes that no kernel uses. They are bundled empty, which halves the size.
UNUSED = re.compile(r"cuda\.h|cuda_runtime\w*\.h|driver_types\.h|crt/.*|.*_ext\.hpp")


def resolve(spelling: str, includer: str | None, roots: list[Path]) -> tuple[str, Path] | None:
    """The one name that a header has in the bundle, and its file. `includer` is set for quoted includes."""
    names = [spelling]
    if includer is not None:
        names.insert(0, os.path.normpath(os.path.join(os.path.dirname(includer), spelling)))
    for name in names:
        for root in roots:
            if (root / name).is_file():
                return name, root / name
    return None


def collect(entries: list[str], roots: list[Path]) -> dict[str, str]:
    headers: dict[str, str] = {}
    pending = [found for entry in entries if (found := resolve(entry, None, roots))]

    def canonical(includer: str, match: re.Match[str]) -> str:
        found = resolve(match[3], includer if match[2] == '"' else None, roots)
        if found is None:
            return match[0]
        pending.append(found)
        return f"{match[1]}<{found[0]}>"

    while pending:
        name, path = pending.pop()
        if name not in headers:
            text = "" if UNUSED.fullmatch(name) else path.read_text(encoding="utf-8")
            text = STANDARD_HEADER_MACRO.sub(r"\1<cuda/std/\2>", text)
            headers[name] = INCLUDE.sub(partial(canonical, name), text)
    return headers


def digest_of(names: Iterable[str], headers: dict[str, str]) -> str:
    texts = "".join(f"{name}\0{headers[name]}\0" for name in sorted(names))
    return hashlib.sha256(texts.encode()).hexdigest()


def own_digests(own: set[str], headers: dict[str, str]) -> dict[str, str]:
    others = digest_of(headers.keys() - own, headers)
    includes = {name: own & {match[3] for match in INCLUDE.finditer(headers[name])} for name in own}
    digests = {}
    for name in own:
        reached = {name}
        while more := {included for each in reached for included in includes[each]} - reached:
            reached |= more
        digests[name] = others[:32] + digest_of(reached, headers)[:32]
    return digests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--roots", type=Path, nargs="+", required=True)
    parser.add_argument("--entries", nargs="+", required=True)
    arguments = parser.parse_args()

    headers = collect(arguments.entries, arguments.roots)
    digests = own_digests(set(arguments.entries), headers)
    parts = (f"{name}\0{digests.get(name, '')}\0{text}\0" for name, text in sorted(headers.items()))
    arguments.output.write_bytes("".join(parts).encode())


if __name__ == "__main__":
    main()
