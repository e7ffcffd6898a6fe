#!/usr/bin/env python3
"""Installs conda-forge packages into a folder. scripts/tools.sh runs it, and supplies py-rattler."""

import argparse
import asyncio
import os
from pathlib import Path

import rattler


async def install(cache: Path, prefix: Path, specs: list[str]) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=cache / "repodata"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("specs", nargs="+", metavar="spec", help="such as kubernetes-client=1.34")
    args = parser.parse_args()
    asyncio.run(install(args.cache, args.prefix, args.specs))
    # rattler's threads may still call into Python, which crashes an interpreter that is shutting down.
    os._exit(0)


if __name__ == "__main__":
    main()
