"""Exact sets of on-chip bytes, cheap enough to update at every instruction."""

Region = tuple[int, int]  # bit masks: which partitions, and which bytes within each of them


class Coverage:
    """A set of (partition, byte) cells, kept as groups of partitions that hold the same bytes."""

    __slots__ = ("_groups",)

    def __init__(self) -> None:
        self._groups: list[Region] = [(-1, 0)]

    def add(self, region: Region) -> None:
        self._update(region[0], -1, region[1])

    def remove(self, region: Region) -> None:
        self._update(region[0], ~region[1], 0)

    def _update(self, partitions: int, keep: int, add: int) -> None:
        groups: list[Region] = []
        for members, held in self._groups:
            if members & ~partitions:
                groups.append((members & ~partitions, held))
            if members & partitions:
                groups.append((members & partitions, held & keep | add))
        if len(groups) > 4:
            joined: dict[int, int] = {}
            for members, held in groups:
                joined[held] = joined.get(held, 0) | members
            groups = [(members, held) for held, members in joined.items()]
        self._groups = groups

    def covers(self, region: Region) -> bool:
        partitions, wanted = region
        for members, held in self._groups:
            if members & partitions and held & wanted != wanted:
                return False
        return True

    def overlaps(self, region: Region) -> bool:
        partitions, wanted = region
        for members, held in self._groups:  # noqa: SIM110 - a generator costs more than the test
            if members & partitions and held & wanted:
                return True
        return False

    def held_by(self, partition: int) -> int:
        return next(held for members, held in self._groups if members >> partition & 1)
