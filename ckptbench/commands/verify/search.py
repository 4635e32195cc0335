"""Check all checkpoints of a place, or only as many as it takes to find the newest whole one."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from ckptbench.analysis.schema import CheckedCheckpoint, Flaw, Verification
from ckptbench.commands.verify.place import Place
from ckptbench.commands.verify.writing import Writers
from ckptbench.errors import Notice, UsageError
from ckptbench.integrity.checker import Checker
from ckptbench.integrity.parts import Damage
from ckptbench.integrity.pointers import is_a_registry, mark_unregistered, pointers_in
from ckptbench.units import listed
from ckptbench.workloads.inventory import Candidate, Run

_MOST_PASSES = 3


class Search:
    def __init__(self, place: Place, checker: Checker, notice: Notice) -> None:
        self._place, self._checker, self._writers = place, checker, Writers(place, notice)
        self._begin_with(place.runs)

    def _begin_with(self, runs: Sequence[Run]) -> None:
        self._runs = [run for run in runs if run.checkpoints]
        self._rows: dict[Candidate, CheckedCheckpoint] = {}
        for run in self._runs:
            self._checker.put_in_order(run)
            mark_unregistered(run)

    @property
    def candidates(self) -> list[Candidate]:
        return [each for run in self._runs for each in run.checkpoints]

    def check(self, *, only_newest: bool) -> None:
        """If a running job replaced all its whole checkpoints meanwhile, check its new ones."""
        for left in reversed(range(_MOST_PASSES)):
            (self._check_until_one_is_whole if only_newest else self._check_all)()
            was_deleted = any(each not in self._rows for each in self.candidates)
            if not left or not was_deleted or any(map(self._newest_whole, self._runs)):
                return
            self._begin_with(self._place.look())

    def _check_all(self) -> None:
        self._check([(run, each) for run in self._runs for each in run.checkpoints])
        self._look_again()

    def _check_until_one_is_whole(self) -> None:
        if len(self._runs) > 1:
            names = [self._checker.url_of(run.path) for run in self._runs]
            raise UsageError(f"--latest needs the folder of one run, and found {listed(names, 3)}")
        for run in self._runs:
            for each in (each for each in reversed(run.checkpoints) if not each.is_export):
                self._check([(run, each)])
                if self._rows[each].state == "whole":
                    return
        self._look_again()

    def verification(self) -> Verification:
        rows = [self._rows[each] for each in self.candidates if each in self._rows]
        newest = filter(None, map(self._newest_whole, self._runs))
        last = max(newest, key=lambda each: each.last_change_s, default=None)
        flaws = list(self._pointer_flaws(self._place.runs))
        return Verification(
            checked_at=datetime.now(UTC),
            checkpoints=rows,
            # A running job may have moved a pointer on since the first listing.
            pointer_flaws=list(self._pointer_flaws(self._place.look())) if flaws else [],
            newest_whole=self._rows[last].name if last else None,
        )

    def _check(self, wanted: Sequence[tuple[Run, Candidate]]) -> None:
        for (_, each), row in zip(wanted, self._checker.check(wanted), strict=True):
            self._rows[each] = row
        newest = {run: each for run, each in wanted if not each.is_export}
        for each in {*newest.values(), *(each for _, each in wanted if self._is_damaged(each))}:
            if self._rows[each].state != "unfinished" and self._writers.has_one(
                each, self._rows[each]
            ):
                self._rows[each].state = "in-progress"

    def _look_again(self) -> None:
        """A job may be writing a damaged checkpoint on another host, or deleting it."""
        for run in self._runs:
            for each in filter(self._is_damaged, run.checkpoints):
                now = self._writers.after_a_pause(each, self._rows[each], self._newest_whole(run))
                if now is None or now.files.items() < each.files.items():
                    del self._rows[each]
                elif now.files != each.files:
                    self._rows[each].state = "in-progress"

    def _is_damaged(self, candidate: Candidate) -> bool:
        return candidate in self._rows and self._rows[candidate].state == "damaged"

    def _newest_whole(self, run: Run) -> Candidate | None:
        checked = (each for each in reversed(run.checkpoints) if each in self._rows)
        return next(
            (c for c in checked if self._rows[c].state == "whole" and not c.is_export), None
        )

    def _pointer_flaws(self, runs: Sequence[Run]) -> Iterator[Flaw]:
        states = {each.path: row.state for each, row in self._rows.items()}
        for folder in (folder for run in runs for folder in run.folders):
            is_first_save = {s for path, s in states.items() if path.parent == folder.path} == {
                "in-progress"
            }
            for name, targets in pointers_in(folder).items():
                file = self._checker.key_of(folder.path / name)
                if isinstance(targets, Damage):
                    if not is_first_save:
                        yield Flaw(file=file, kind="pointer", what=str(targets))
                    continue
                damaged = [each for each in targets if states.get(folder.path / each) == "damaged"]
                if damaged and not is_a_registry(name):
                    yield Flaw(
                        file=file, kind="pointer", what=f"names {damaged[0]}, which is damaged"
                    )
