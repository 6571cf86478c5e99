"""report.md, which is written again as each part begins and ends, and the logs beside it."""

import os
import shutil
from datetime import datetime, timezone
from pathlib import Path

_TAIL_LINES = 40
_LINE_LENGTH = 300
_PASSED = "passed"


def note(text):
    """Adds a paragraph to the running part's section. It stays if the part then fails."""
    with Path(os.environ["KIT_NOTES"]).open("a") as notes:
        notes.write(f"{text}\n\n")


def table(header, rows):
    return "\n".join(
        f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows]
    )


class Report:
    def __init__(self, folder, names, *, device, size):
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / "report.md"
        self._folder = folder
        self._rows = dict.fromkeys(names, ("not run", ""))
        self._sections = []
        began = datetime.now(timezone.utc)
        self._about = f"{began:%Y-%m-%d %H:%M} UTC, `--device {device} --size {size}`."

    def begin(self, name, seconds):
        """Returns the files for its output and its notes."""
        for earlier in self._logs(name):
            earlier.unlink()
        self._notes(name).write_text("")
        self._update(name, f"begun, with a limit of {seconds:.0f} s", "")
        return self._folder / f"{name}.log", self._notes(name)

    def keep_logs(self, name, work):
        for log in work.rglob("*.log"):
            if log.stat().st_size:
                shutil.copyfile(log, self._folder / f"{name}.{log.name}")

    def end(self, name, failure, seconds):
        notes = self._notes(name).read_text()
        self._notes(name).unlink()
        tails = map(_tail, self._logs(name)) if failure else ()
        self._sections.append(f"## {name}\n\n{notes}{''.join(tails)}")
        self._update(name, f"FAILED: {failure}" if failure else _PASSED, f"{seconds:.0f}")

    def all_passed(self):
        return all(outcome == _PASSED for outcome, _ in self._rows.values())

    def text(self):
        outcomes = table(["Part", "Outcome", "Seconds"], [(n, *r) for n, r in self._rows.items()])
        return f"# Sparrow's GPU kit\n\n{self._about}\n\n{outcomes}\n\n{''.join(self._sections)}"

    def _update(self, name, outcome, seconds):
        self._rows[name] = outcome, seconds
        print(f"{name}: {outcome}", flush=True)
        draft = self.path.with_suffix(".part")
        draft.write_text(self.text())
        draft.replace(self.path)

    def _notes(self, name):
        return self._folder / f"{name}.notes"

    def _logs(self, name):
        """The part's own output, then that of the processes that it started."""
        return [*self._folder.glob(f"{name}.log"), *sorted(self._folder.glob(f"{name}.*.log"))]


def _tail(log):
    lines = log.read_text(errors="replace").splitlines()[-_TAIL_LINES:]
    quoted = "".join(f"    {line[:_LINE_LENGTH]}\n" for line in lines)
    return f"The end of {log.name}:\n\n{quoted}\n"
