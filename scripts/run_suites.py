#!/usr/bin/env python3
"""Runs compiled test suites side by side. Cargo would run one at a time, and they mostly wait.

Usage: cargo test --no-run --message-format json | scripts/run_suites.py

SUITES_AT_ONCE and RUST_TEST_THREADS set how many suites, and how many tests of each, run at once.
"""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

# These start first, so that the run does not end with one of them alone.
SLOWEST = ["ship", "outbound", "doctor", "tls", "resilience"]


@dataclass(frozen=True)
class Suite:
    name: str
    executable: str
    package: Path


@dataclass(frozen=True)
class Result:
    suite: Suite
    passed: bool
    output: str
    seconds: float


def main() -> int:
    messages = [json.loads(line) for line in sys.stdin]
    built = [message for message in messages if message.get("executable")]
    environment = {"RUST_TEST_THREADS": "4", **os.environ}
    suites = []
    for artifact in built:
        name, kind = artifact["target"]["name"], artifact["target"]["kind"][0]
        if artifact["profile"]["test"]:
            label = name if kind == "test" else f"{name} ({kind})"
            suites.append(Suite(label, artifact["executable"], Path(artifact["manifest_path"]).parent))
        elif kind == "bin":
            environment[f"CARGO_BIN_EXE_{name}"] = artifact["executable"]
    if not suites or not messages[-1].get("success"):
        sys.exit("run_suites.py: the tests were not built")
    suites.sort(key=lambda suite: (SLOWEST + [suite.name]).index(suite.name))

    failed = []
    with ThreadPoolExecutor(int(os.environ.get("SUITES_AT_ONCE", "3"))) as pool:
        for future in as_completed([pool.submit(run, suite, environment) for suite in suites]):
            result = future.result()
            print(f"==== {result.suite.name}: {result.seconds:.0f} s\n{result.output}", flush=True)
            if not result.passed:
                failed.append(result.suite.name)
    print(f"Failed suites: {', '.join(failed)}" if failed else f"All {len(suites)} suites passed.")
    return 1 if failed else 0


def run(suite: Suite, environment: dict[str, str]) -> Result:
    """Runs a suite in the folder, and with the variables, that cargo would give it."""
    start = time.monotonic()
    # insta would otherwise ask cargo for the workspace's folder.
    folders = dict.fromkeys(["CARGO_MANIFEST_DIR", "INSTA_WORKSPACE_ROOT"], str(suite.package))
    process = subprocess.run(
        [suite.executable],
        cwd=suite.package,
        env=environment | folders,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    return Result(suite, process.returncode == 0, process.stdout, time.monotonic() - start)


if __name__ == "__main__":
    sys.exit(main())
