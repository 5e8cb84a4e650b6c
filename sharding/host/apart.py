"""Keeps track of the workers that have merged other LoRAs than the rest, for a later job."""

from __future__ import annotations

from collections.abc import Sequence


class MergedApart:
    """A *mark* stands for the patches of one unit, and a *version* for those of all units."""

    def __init__(self) -> None:
        self.versions: dict[int, object] = {}
        """By rank, for the workers that may differ. It is None where that is not known."""
        self._marks: dict[str, dict[int, object]] = {}
        self._patches: dict[tuple[str, int], object] = {}
        """A mark names some objects by their `id`, which no other may take meanwhile."""

    def __contains__(self, unit: str) -> bool:
        return bool(self._marks.get(unit))

    def holds(self, unit: str, ranks: Sequence[int], mark: object, usual: object) -> bool:
        marks = self._marks.get(unit, {})
        return all(marks.get(rank, usual) == mark for rank in ranks)

    def note(
        self, unit: str, ranks: Sequence[int], patches: object, mark: object, usual: object
    ) -> None:
        self._patches.update({(unit, rank): patches for rank in ranks})
        marks = self._marks.get(unit, {}) | dict.fromkeys(ranks, mark)
        self._marks[unit] = {rank: own for rank, own in marks.items() if own != usual}

    def forget(self, unit: str) -> None:
        """All workers are storing that unit anew."""
        self._patches = {key: own for key, own in self._patches.items() if key[0] != unit}
        if self._marks.pop(unit, None):
            self.versions = dict.fromkeys(self.versions)
