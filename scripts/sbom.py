#!/usr/bin/env python3
"""Prints a CycloneDX bill of materials for the released binary: the crates that are linked into it,
Rust's standard library, and glibc. The same checkout and toolchain give the same bytes."""

import argparse
import json
import os
import re
import subprocess
import tomllib
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

REPOSITORY = Path(__file__).resolve().parent.parent
# A line of `cargo tree`: the depth, the name, the version, and after any notes the licence.
TREE_LINE = re.compile(r"(\d+)(\S+) v(\S+)[^|]*\|(.*)\|")

Json = dict[str, object]


@dataclass(frozen=True, order=True)
class Crate:
    name: str
    version: str
    licence: str

    @property
    def purl(self) -> str:
        return f"pkg:cargo/{self.name}@{quote(self.version)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", required=True, help="such as x86_64-unknown-linux-gnu")
    args = parser.parse_args()

    program, dependencies = linked_crates(args.target)
    lock = tomllib.loads((REPOSITORY / "Cargo.lock").read_text())
    checksums = {(entry["name"], entry["version"]): entry.get("checksum") for entry in lock["package"]}
    crates = sorted(set(dependencies) - {program})
    libraries = [crate_component(crate, checksums[crate.name, crate.version]) for crate in crates]
    toolchain = toolchain_components()

    graph = {crate.purl: sorted(child.purl for child in children) for crate, children in dependencies.items()}
    graph[program.purl] += [str(component["bom-ref"]) for component in toolchain]
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.5",
        "version": 1,
        "metadata": {"component": crate_component(program, None) | {"type": "application"}},
        "components": libraries + toolchain,
        "dependencies": [{"ref": ref, "dependsOn": graph[ref]} for ref in sorted(graph)],
    }
    print(json.dumps(document, indent=2))


def linked_crates(target: str) -> tuple[Crate, dict[Crate, set[Crate]]]:
    """The program, and each crate's direct dependencies.

    `cargo metadata` would also list what only the tests' features bring in."""
    tree = output(
        *("cargo", "tree", "--locked", "--package", "sourcepin", "--target", target),
        *("--edges", "normal,no-proc-macro", "--prefix", "depth", "--format", "{p}|{l}|"),
    )
    dependencies: dict[Crate, set[Crate]] = {}
    ancestors: list[Crate] = []
    for line in tree.splitlines():
        match = TREE_LINE.match(line)
        if match is None:
            raise SystemExit(f"sbom.py: cargo tree printed an unexpected line: {line}")
        depth, crate = int(match[1]), Crate(match[2], match[3], match[4])
        ancestors[depth:] = [crate]
        dependencies.setdefault(crate, set())
        if depth > 0:
            dependencies[ancestors[depth - 1]].add(crate)
    return ancestors[0], dependencies


def crate_component(crate: Crate, checksum: str | None) -> Json:
    # Older crates write a choice of licences with a slash.
    licence = re.sub(r" ?/ ?", " OR ", crate.licence)
    hashes = [{"alg": "SHA-256", "content": checksum}] if checksum else []
    return component(crate.name, crate.version, licence, crate.purl) | {"hashes": hashes}


def toolchain_components() -> list[Json]:
    rust = output("rustc", "--version").split()[1]
    glibc = str(os.confstr("CS_GNU_LIBC_VERSION")).split()[1]
    return [
        component("rust-std", rust, "MIT OR Apache-2.0", f"pkg:generic/rust-std@{rust}")
        | {"cpe": f"cpe:2.3:a:rust-lang:rust:{rust}:*:*:*:*:*:*:*"},
        component("glibc", glibc, "LGPL-2.1-or-later", f"pkg:generic/glibc@{glibc}")
        | {"cpe": f"cpe:2.3:a:gnu:glibc:{glibc}:*:*:*:*:*:*:*"},
    ]


def component(name: str, version: str, licence: str, purl: str) -> Json:
    return {
        "type": "library",
        "bom-ref": purl,
        "name": name,
        "version": version,
        "licenses": [{"expression": licence}] if licence else [],
        "purl": purl,
    }


def output(*command: str) -> str:
    return subprocess.run(command, cwd=REPOSITORY, check=True, stdout=subprocess.PIPE, text=True).stdout


if __name__ == "__main__":
    main()
