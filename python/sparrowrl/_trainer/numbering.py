"""Counts versions across the numbers that a hub skips when it takes a run over."""

from sparrowrl._binding import abi


class Numbering:
    def __init__(self) -> None:
        self.highest = abi.NO_VERSION
        # The first number after each skip, and how many were skipped.
        self._skips: list[tuple[int, int]] = []

    def note(self, number: int, *, is_own: bool) -> None:
        """Notes the hub's newest version. A publisher's own is the next after any that it knew."""
        if is_own and number > self.highest + 1:
            self._skips.append((number, number - self.highest - 1))
        # A hub that was restored from a backup uses numbers again.
        self.highest = number if is_own else max(self.highest, number)

    def position(self, number: int) -> int:
        """The number that the version would have had if none had been skipped."""
        return number - sum(skipped for first, skipped in self._skips if first <= number)
