"""The report: what the checks say, on the console and in one Markdown file."""

from __future__ import annotations

import sys
import textwrap
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...errors import ShardweaveError
from .redaction import Redactor

FORMAT = 1
"""Grows whenever a line of the report changes its meaning."""

_LONGEST_ENTRY = 4000
"""In characters. Even with a failure in every check, the file then fits in a GitHub issue."""


class Report:
    """Each line is redacted, and reaches the file at once, so that even a crash leaves a report."""

    def __init__(self, path: Path, title: str, comfyui: Path) -> None:
        self.verdicts: dict[str, bool] = {}
        """Whether each check passed, by its title."""
        self._path = path
        self._redact = Redactor.for_this_machine(comfyui)
        self._current = ""
        self._began = time.monotonic()
        self._file = path.open("w", encoding="utf-8", buffering=1)
        self._write(f"# {title} (report format {FORMAT})")

    def __enter__(self) -> Report:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        failed = [title for title, passed in self.verdicts.items() if not passed]
        verdict = f"FAILED: {', '.join(failed)}." if failed else "All checks passed."
        if kind:
            verdict = f"STOPPED by {kind.__name__} during: {self._current}."
        with self._file:
            self._write(
                f"\n## Verdict\n\n{verdict} It took {time.monotonic() - self._began:.0f} s."
            )
        _show(f"\nFor a bug report, paste the file {self._path}.")

    @property
    def passed(self) -> bool:
        return all(self.verdicts.values())

    @contextmanager
    def check(self, title: str) -> Iterator[None]:
        """Encloses one section. An error inside fails it, and goes no further."""
        self._current = title
        self.verdicts[title] = True
        self._write(f"\n## {title}\n")
        try:
            yield
        except ShardweaveError as error:
            self.fail(str(error))
        except Exception:
            self.fail(traceback.format_exc())

    def say(self, text: str) -> None:
        # Redacted first, as a cut through a path or a name would hide it from the redactor.
        text = self._redact(text.rstrip())
        if len(text) > _LONGEST_ENTRY:
            text = f"{text[: _LONGEST_ENTRY // 4]}\n[...]\n{text[-_LONGEST_ENTRY * 3 // 4 :]}"
        self._write(textwrap.indent(text, "    "))  # Markdown keeps such lines as they are

    def fail(self, text: str) -> None:
        """Fails the present check, which goes on."""
        self.verdicts[self._current] = False
        self.say(f"FAILED: {text}")

    def _write(self, text: str) -> None:
        self._file.write(f"{text}\n")
        _show(text)


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # a redirected Windows console takes few scripts
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
