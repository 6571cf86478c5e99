"""Remembers which step each of a trainer's recent versions holds."""

_MOST_KEPT = 65_536


class StepLabels:
    """One thread publishes, and any may ask."""

    def __init__(self) -> None:
        self._steps: dict[int, int] = {}
        self._expected = 0

    def expect(self, step: int) -> None:
        """An actor may use a version before the call that made it has returned its number."""
        self._expected = step

    def note(self, version: int, step: int) -> None:
        self._steps[version] = step
        if len(self._steps) > _MOST_KEPT:
            del self._steps[next(iter(self._steps))]

    def of(self, version: int) -> int:
        return self._steps.get(version, self._expected)
