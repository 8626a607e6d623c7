#!/usr/bin/env python3
"""Fail if the files of a crate import each other in a circle, and print each circle.

A file imports another if it names an item that the other defines, in a `use` or in a path.
Re-exports and globs are followed to the definition, so declaring and re-exporting a module is not
an import. Code under #[cfg(test)] is exempt. Methods are not followed, since that would need types.

usage: import-circles.py [CRATE...]   Packages or folders. The default is the whole workspace.
"""

from __future__ import annotations

import json
import re
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

Names = tuple[str, ...]
Reader = Callable[[Path], str | None]
# For each file, the files that it imports, each with one item as an example.
Graph = dict[Path, dict[Path, str]]

TOKEN = re.compile(
    r"""(?P<comment>//[^\n]*|/\*.*?\*/)
    | [bc]?r(?P<hashes>\#*)".*?"(?P=hashes) | "(?:\\.|[^"\\])*"
    | '(?:\\.[^']*|[^'\\])' | '?\w+ | :: | \.\. | \S""",
    re.DOTALL | re.VERBOSE,
)
OPENERS, CLOSERS = {"(", "[", "{"}, {")", "]", "}"}
# Macros define these too, so they count at any depth. The others would be taken for methods.
TYPE_KEYWORDS = {"struct", "enum", "union", "trait", "static"}
ITEM_KEYWORDS = TYPE_KEYWORDS | {"fn", "const", "type"}


@dataclass(eq=False)
class Module:
    file: Path
    folder: Path
    parent: Module | None
    children: dict[str, Module] = field(default_factory=dict)
    items: set[str] = field(default_factory=set)
    imports: dict[str, list[Names]] = field(default_factory=dict)
    globs: list[Names] = field(default_factory=list)
    # The paths in its code and in its private `use` declarations.
    paths: set[Names] = field(default_factory=set)

    def all(self) -> Iterator[Module]:
        yield self
        for child in self.children.values():
            yield from child.all()


def tokenize(text: str) -> list[str]:
    return [match[0] for match in TOKEN.finditer(text) if not match["comment"]]


def after_group(tokens: list[str], at: int) -> int:
    """The position after the bracket that closes the one at `at`."""
    depth = 0
    for end in range(at, len(tokens)):
        depth += (tokens[end] in OPENERS) - (tokens[end] in CLOSERS)
        if depth == 0:
            return end + 1
    return len(tokens)


def after_item(tokens: list[str], at: int) -> int:
    """The position after the item, field or statement that starts at `at`."""
    ends = {";", ","}
    while at < len(tokens) and tokens[at] not in CLOSERS:
        token = tokens[at]
        at = after_group(tokens, at) if token in OPENERS else at + 1
        if token in ends or token == "{":
            break
        if token in ITEM_KEYWORDS or token in ("impl", "let"):
            ends = {";"}
    return at


def use_tree(tokens: deque[str], path: Names) -> Iterator[tuple[str, Names]]:
    """Each name that a `use` declares, with its path. The name of a glob is `*`."""
    while tokens[0] == "::" or tokens[0].isidentifier() and tokens[0] != "as":
        token = tokens.popleft()
        if token != "::" and not (token == "self" and path):
            path += (token,)
    if tokens[0] == "{":
        while tokens.popleft() != "}":
            if tokens[0] != "}":
                yield from use_tree(tokens, path)
    elif tokens[0] == "*":
        yield tokens.popleft(), path
    elif tokens[0] == "as":
        tokens.popleft()
        yield tokens.popleft(), path
    else:
        yield path[-1], path


def parse_use(module: Module, tokens: list[str], is_public: bool) -> None:
    for name, path in use_tree(deque(token for token in tokens if token != "$"), ()):
        if name == "*":
            module.globs.append(path)
        else:
            module.imports.setdefault(name, []).append(path)
            if not is_public:
                module.paths.add(path)


def parse_mod(module: Module, name: str, body: list[str] | None, read: Reader) -> None:
    child = Module(module.file, module.folder / name, module)
    if body is None:
        for file in (module.folder / f"{name}.rs", child.folder / "mod.rs"):
            if (text := read(file)) is not None:
                child.file, body = file, tokenize(text)
    module.children[name] = child
    parse(child, body or [], read)


def parse(module: Module, tokens: list[str], read: Reader) -> None:
    tokens = ["", *tokens, "", ""]
    variables = {
        name
        for before, name, after in zip(tokens, tokens[1:], tokens[2:])
        if name.islower() and (before in ("let", "mut", "|", "for") or after == ":")
    }
    at, depth = 1, 0
    while at < len(tokens) - 2:
        before, token, after = tokens[at - 1 : at + 2]
        end = at + 1
        if token == "#" and after in ("[", "!"):
            end = after_group(tokens, tokens.index("[", at))
            if re.match(r"#!?\[cfg\((all\()?test\b", "".join(tokens[at:end])):
                end = len(tokens) if after == "!" else after_item(tokens, end)
        elif token == "use" and after != "<":
            end = tokens.index(";", at) + 1
            parse_use(module, tokens[at + 1 : end], is_public=before in ("pub", ")"))
        elif token == "mod" and after.isidentifier():
            end = after_item(tokens, at)
            body = tokens[at + 3 : end - 1] if tokens[at + 2] == "{" else None
            parse_mod(module, after, body, read)
        elif token in ITEM_KEYWORDS:
            if before != "*" and (depth == 0 or token in TYPE_KEYWORDS):
                module.items.add(after)
        elif token.isidentifier() and before not in (".", "fn") and after != ":":
            while tokens[end] == "::" and tokens[end + 1].isidentifier():
                end += 2
            if token not in variables or after in ("::", "("):
                module.paths.add(tuple(tokens[at:end:2]))
        else:
            depth += (token in OPENERS) - (token in CLOSERS)
        at = end


@dataclass(frozen=True)
class Definition:
    """An item of a module, or with no name the module itself."""

    module: Module
    name: str | None = None


Visited = frozenset[tuple[Module, str]]


def look_up(module: Module, name: str, visited: Visited) -> list[Definition] | None:
    """What `name` means in `module`. Another crate's item has no definition here."""
    if (module, name) in visited:
        return None
    visited |= {(module, name)}
    if name == "self" or (name == "crate" and not module.parent):
        return [Definition(module)]
    if name in ("super", "crate") and module.parent:
        return look_up(module.parent, "self" if name == "super" else name, visited)
    # A function may have the name of a module.
    found = [Definition(module, name)] if name in module.items else []
    if name in module.children:
        found.append(Definition(module.children[name]))
    for path in module.imports.get(name, []):
        found += resolve(module, path, visited)
    if found or name in module.imports:
        return found
    for glob in module.globs:
        is_local = glob[0] in (
            "self",
            "super",
            "crate",
            *module.children,
            *module.imports,
        )
        for source in resolve(module, glob, visited) if is_local else []:
            if (
                not source.name
                and (there := look_up(source.module, name, visited)) is not None
            ):
                return there
    return None


def resolve(
    module: Module, path: Names, visited: Visited = frozenset()
) -> list[Definition]:
    is_child = len(path) > 1 and path[0] in module.children
    found = (
        [Definition(module.children[path[0]])]
        if is_child
        else look_up(module, path[0], visited)
    )
    for name in path[1:]:
        inner = next((each.module for each in found or [] if not each.name), None)
        if inner is None:
            break
        found = look_up(inner, name, visited)
        if found is None:
            # It compiles, so a macro defines it.
            found = [Definition(inner, name)]
    return found or []


def import_graph(root: Path, read: Reader) -> Graph:
    crate = Module(root, root.parent, None)
    parse(crate, tokenize(read(root) or ""), read)
    graph: Graph = {}
    for module in crate.all():
        imports = graph.setdefault(module.file, {})
        for path in sorted(module.paths):
            for found in resolve(module, path):
                if found.name and found.module.file != module.file:
                    imports.setdefault(found.module.file, found.name)
    return graph


def circles(graph: Graph) -> list[list[Path]]:
    """The circles that have no smaller one among their files, shortest first."""
    found: dict[frozenset[Path], list[Path]] = {}
    for start in sorted(graph):
        routes, queue = {start: [start]}, deque([start])
        while queue:
            file = queue.popleft()
            if start in graph[file]:
                found.setdefault(frozenset(routes[file]), routes[file])
            for imported in sorted(graph[file].keys() - routes.keys()):
                routes[imported] = [*routes[file], imported]
                queue.append(imported)
    minimal = (
        route for files, route in found.items() if not any(f < files for f in found)
    )
    return sorted(minimal, key=len)


def self_test() -> None:
    """Checks small crates, in which b imports a unless the example replaces it."""

    def check(expected: str, a: str, lib: str = "", **others: str) -> None:
        files = {"lib": f"mod a; mod b; {lib}", "a": f"pub struct A; {a}"}
        files |= {"b": "use crate::a::A; pub struct B; pub fn run() {}"} | others
        graph = import_graph(Path("lib.rs"), lambda file: files.get(file.stem))
        found = ", ".join(
            " ".join(file.stem for file in route) for route in circles(graph)
        )
        assert found == expected, (
            f"expected {expected!r} and found {found!r} in {files}"
        )

    check("", "")
    check("a b", "use crate::b::B;")
    check("a b", "use super::{b::{self, B as Other}};")
    check("a b", "fn f() { super::b::run() }")
    check("a b", "use crate::b; fn f(_: b::B) {}")
    check("a b", "use crate::B;", lib="pub use self::b::B;")
    check("a b", "use super::*; fn f() { run() }", lib="pub use b::*;")
    check("a b", "mod inner { use super::super::b::B; }")
    check("a b", "use crate::b::Id;", b="use crate::a::A; id!(Id);")
    check("a b", "#[cfg(test)] fn f<X, Y>() {} #[cfg(not(test))] use crate::b::B;")
    check("a b", "const Q: char = '\"'; fn f<'a>(_: &'a crate::b::B) { \"\" }")
    check("a c b", "use crate::c::C;", lib="mod c;", c="use crate::b::B; pub struct C;")
    check("a lib", "use super::Parent;", lib="pub use a::A; struct Parent(A);")
    check("", "use super::Parent;", lib="pub use a::A; struct Parent;")
    check("", "use crate::b::*; fn f(run: u8) -> u8 { run }")
    check(
        "", "#[cfg(test)] mod tests { use crate::b::B; } #[cfg(test)] use crate::b::B;"
    )
    check(
        "",
        '/// [`crate::b::B`]\nconst S: &str = r#"a " crate::b::B"#; /* crate::b::B */',
    )


def main() -> int:
    self_test()
    workspace = Path(__file__).resolve().parent.parent
    command = ["cargo", "metadata", "--no-deps", "--format-version", "1"]
    packages = json.loads(subprocess.check_output(command, cwd=workspace))["packages"]
    wanted = {name.rstrip("/") for name in sys.argv[1:]}
    unknown, count = set(wanted), 0
    for package in packages:
        names = {
            package["name"],
            str(Path(package["manifest_path"]).parent.relative_to(workspace)),
        }
        unknown -= names
        if wanted and not wanted & names:
            continue
        for target in package["targets"]:
            if target["kind"] == ["test"]:
                continue
            graph = import_graph(
                Path(target["src_path"]),
                lambda file: file.read_text() if file.exists() else None,
            )
            for route in circles(graph):
                count += 1
                print(f"A circle in {package['name']}:")
                for file, imported in zip(route, route[1:] + route[:1]):
                    source = imported.relative_to(workspace)
                    print(
                        f"  {file.relative_to(workspace)} uses {graph[file][imported]} of {source}"
                    )
    if unknown:
        sys.exit(f"no such crate: {', '.join(sorted(unknown))}")
    print(f"Import circles: {count}")
    return int(count > 0)


if __name__ == "__main__":
    sys.exit(main())
