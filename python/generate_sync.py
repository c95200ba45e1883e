"""Writes the blocking client from the asyncio one. With `--check`, it fails if that is out of date."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import unasync

PACKAGE = Path(__file__).with_name("holdover")
BY_HAND = ("__init__.py", "runtime.py")


def ruff(text: str, path: Path, *arguments: str) -> str:
    command = [sys.executable, "-m", "ruff", *arguments, "--quiet", "--stdin-filename", str(path)]
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def generate(source: Path, target: Path) -> str:
    text = re.sub(r"Awaitable\[(\w+)\]", r"\1", source.read_text())
    # In strings and comments too.
    text = re.sub(r"\bAsync(?=[A-Z])", "", text).replace("    @runtime.opens\n", "")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in").mkdir()
        Path(folder, "in", "it.py").write_text(text)
        unasync.unasync_files([f"{folder}/in/it.py"], [unasync.Rule("/in/", "/out/")])
        text = f"# Generated from _async/{source.name}. Edit that.\n" + Path(folder, "out", "it.py").read_text()
    return ruff(ruff(text, target, "check", "--fix-only"), target, "format")


for source in sorted(PACKAGE.glob("_async/*.py")):
    if source.name not in BY_HAND:
        target = PACKAGE / "_sync" / source.name
        if "--check" not in sys.argv:
            target.write_text(generate(source, target))
        elif target.read_text() != generate(source, target):
            sys.exit(f"{target} is out of date; run {sys.argv[0]}")
