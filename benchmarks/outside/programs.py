"""What a suite lists, and the folder where the packages that its programs need are kept."""

import hashlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path


class Unavailable(Exception):
    """A program cannot be run here. The message says what the user can do about it."""


@dataclass(frozen=True)
class Command:
    """What follows `tilewright check`. It must fail if the program's results are wrong."""

    words: Sequence[str | Path]
    python_path: Sequence[Path] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    folder: Path | None = None


@dataclass(frozen=True)
class Cache:
    root: Path
    checkouts: Mapping[str, Path]

    def packages(self, *pins: str) -> Path:
        """A folder for `PYTHONPATH` with these packages, and without what they depend on."""
        return self.made(pins, lambda folder: pip("install", "--target", folder, *pins))

    def made(self, key: Sequence[str], make: Callable[[Path], object]) -> Path:
        """A folder that `make` fills once. The first word of `key` names it."""
        digest = hashlib.sha256(repr([*key, sys.implementation.cache_tag]).encode()).hexdigest()
        folder = self.root / f"{key[0].replace('==', '-')}-{digest[:8]}"
        if not folder.exists():
            self.root.mkdir(parents=True, exist_ok=True)
            partial = Path(tempfile.mkdtemp(dir=self.root))
            try:
                make(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        return folder

    def checkout(self, name: str) -> Path:
        """The user's own copy of a repository, for programs that are in no package."""
        if name not in self.checkouts:
            raise Unavailable(f"it is in no package: pass --checkout {name}=FOLDER")
        return self.checkouts[name]


@dataclass(frozen=True)
class Program:
    """`prepare` runs only if the program is chosen. `target` becomes `TILEWRIGHT_TARGET`.

    `known_errors` has the rules that the program really breaks, each with the reason to say so.
    """

    name: str
    target: str
    prepare: Callable[[Cache], Command]
    known_errors: Mapping[str, str] = field(default_factory=dict)


def pip(action: str, *words: str | Path) -> None:
    command = [sys.executable, "-m", "pip", action, "--quiet", "--no-deps", *words]
    subprocess.run(command, check=True)
