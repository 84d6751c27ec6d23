"""Worker 0 keeps the ranks' notes of the steps after each save, and after a resume compares them."""

import json
import logging
import threading
from dataclasses import dataclass, field

from mnist_api.masking import mask
from mnist_api.model import Json
from mnist_api.resume import Resume, Verdict, worst
from mnist_runtime.differences import Difference, find_difference, first_of, tolerance

log = logging.getLogger(__name__)
FORMAT = 2
_KEPT = 4  # saves of each kind whose notes are held, as the storage may be that far behind
_Notes = dict[int, dict[int, Json]]
"""By step and by rank. At the step of the save, a rank's note is its setup."""


@dataclass
class _AfterSave:
    is_snapshot: bool
    notes: _Notes = field(default_factory=dict)


class ResumeCheck:
    def __init__(self, earlier: Resume | None) -> None:
        self._lock = threading.Lock()
        self._saves: dict[int, _AfterSave] = {}
        self._earlier = earlier
        self._own: Resume | None = None
        self._step: int | None = None
        """That of the resume, while its verdict may still change."""
        self._expected: _Notes = {}
        self._again: _Notes = {}
        self._tolerated: dict[int, float] = {}
        self._has_stepped = False

    @property
    def verdict(self) -> Resume | None:
        """The worst of the run's resumes."""
        return worst(self._earlier, self._own)

    @property
    def differs(self) -> bool:
        """Of this round's resume."""
        return self._own is not None and self._own.verdict == "Differs"

    def expect(
        self, step: int, stored: bytes | None, earlier: Resume | None, spoiled_from: int | None = None
    ) -> None:
        """The run goes on from `step`. `stored` are the notes of that checkpoint, if it has any.

        The steps from `spoiled_from` on had diverged, and are meant to come out otherwise.
        """
        notes = _decode(stored).items()
        with self._lock:
            self._step, self._earlier = step, worst(earlier, self._earlier)
            self._expected = {at: each for at, each in notes if at == step or at < (spoiled_from or at + 1)}

    def add(self, rank: int, message: Json) -> None:
        since, step, note = message["since"], message["step"], message["note"]
        with self._lock:
            if since not in self._saves:
                self._begin_save(since, is_snapshot=message.get("snapshot", True))
            save = self._saves[since]
            if step == since:  # a checkpoint may follow a snapshot of the same step
                save.is_snapshot &= message["snapshot"]
            save.notes.setdefault(step, {}).setdefault(rank, {}).update(note)
            if self._step is not None:
                self._compare(rank, step, note)

    def _begin_save(self, step: int, *, is_snapshot: bool) -> None:
        self._saves[step] = _AfterSave(is_snapshot)
        for old in sorted(at for at, each in self._saves.items() if each.is_snapshot == is_snapshot)[:-_KEPT]:
            if old != step:
                del self._saves[old]

    def notes_after(self, step: int) -> bytes | None:
        """Those of the checkpoint of `step`, as they are stored."""
        with self._lock:
            save = self._saves.get(step)
            return json.dumps({"formatVersion": FORMAT, "notes": save.notes}).encode() if save else None

    def has_update_after(self, step: int) -> bool:
        """Whether the notes of the save of `step` are enough to check a resume from it."""
        with self._lock:
            notes = self._saves[step].notes if step in self._saves else {}
            updated = ([each.get("updated") for each in ranks.values()] for ranks in notes.values())
            return any(all(each) and len(each) == len(notes.get(step, ())) for each in updated)

    def finish(self, *, completed: bool) -> None:
        """Judges by what has come, as a rank may have failed before its note."""
        with self._lock:
            for step in sorted(self._again):
                self._judge(step)
            if self._step is not None and self._own is None and completed and not self._has_stepped:
                self._decide("Exact", "no step was left to take")
            elif self._step is not None and self._own is None and self._has_stepped:
                self._decide("Unchecked", _NOTHING_TO_COMPARE)

    def _compare(self, rank: int, step: int, note: Json) -> None:
        assert self._step is not None
        if "setup" in note:
            if step == self._step:
                self._compare_setups(rank, note["setup"])
            return
        self._has_stepped |= "weights" in note
        if rank in self._expected.get(step, ()):
            self._again.setdefault(step, {}).setdefault(rank, {}).update(note)
        for each in sorted(self._again):
            expected, again = self._expected[each], self._again[each]
            if not all(again.get(at, {}).keys() >= own.keys() for at, own in expected.items()):
                return
            self._judge(each)
        if self._own is None and "weights" in note and step > max(self._expected, default=0):
            self._decide("Unchecked", _NOTHING_TO_COMPARE)

    def _compare_setups(self, rank: int, setup: Json) -> None:
        assert self._step is not None
        notes = self._expected.get(self._step, {})
        setups = {at: own["setup"] for at, own in notes.items() if "setup" in own}
        if (first := setups.get(rank) or next(iter(setups.values()), None)) is None:
            return
        self._tolerated[rank] = tolerance(first, setup)
        if first["shape"] != setup["shape"]:
            self._decide("Rounding", f"it went on with {setup['shape']} in place of {first['shape']}")

    def _judge(self, step: int) -> None:
        expected, again = self._expected.get(step, {}), self._again.pop(step, {})
        found: list[Difference] = []
        for rank, note in again.items():
            tolerated = self._tolerated.get(rank, 0)
            if each := find_difference(expected[rank], note, step=step, rank=rank, tolerated=tolerated):
                found.append(each)
        updated = any(note.get("updated") and expected[rank].get("updated") for rank, note in again.items())
        if difference := first_of(found):
            self._decide("Rounding" if difference.is_rounding else "Differs", str(difference))
        elif self._step is not None and updated:
            self._own = Resume(verdict="Exact", step=self._step)  # unless a later step differs

    def _decide(self, verdict: Verdict, message: str) -> None:
        if self._step is None:
            return
        self._own, self._step = Resume(verdict=verdict, step=self._step, message=mask(message)), None
        self._expected, self._again = {}, {}
        if verdict == "Differs":
            log.warning("%s", self._own.warning)


_NOTHING_TO_COMPARE = (
    "no update of the weights after that checkpoint had been noted, so none could be compared"
)


def _decode(stored: bytes | None) -> _Notes:
    """Notes only serve a check, so ones that cannot be read count as none."""
    try:
        fields = json.loads(stored or b"")
        notes = fields["notes"] if fields["formatVersion"] == FORMAT else {}
        return {int(step): {int(rank): note for rank, note in own.items()} for step, own in notes.items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        return {}
