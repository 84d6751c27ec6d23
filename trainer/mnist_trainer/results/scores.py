"""What a model's answers on labelled images add up to."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mnist_trainer.data.dataset import Split

Classes = NDArray[np.int64]
Confusion = Counter[tuple[int, int]]
"""By true class and answer. Sparse, as thousands of classes make millions of pairs."""


@dataclass(frozen=True, kw_only=True)
class ClassScore:
    name: str
    images: int
    recall: float | None
    """None without images of this class."""
    precision: float | None
    """None if the model never answered it."""


@dataclass(frozen=True, kw_only=True)
class Mistake:
    index: int
    truth: int
    answer: int
    confidence: float
    file: str | None = None
    thumbnail: str | None = None
    """As a data: URL."""


@dataclass(frozen=True, kw_only=True)
class Scores:
    class_names: tuple[str, ...]
    loss: float
    confusion: Confusion
    mistakes: list[Mistake]
    """The surest first. Stored scores have only the first few."""

    @property
    def images(self) -> int:
        return self.confusion.total()

    @property
    def right(self) -> int:
        return sum(count for (truth, answer), count in self.confusion.items() if truth == answer)

    @property
    def accuracy(self) -> float:
        return self.right / self.images

    @property
    def macro_f1(self) -> float:
        return macro_f1(self.confusion)

    @property
    def classes(self) -> list[ClassScore]:
        given, answered = _totals(self.confusion)
        return [
            ClassScore(
                name=name,
                images=given[index],
                recall=self.confusion[index, index] / given[index] if given[index] else None,
                precision=self.confusion[index, index] / answered[index] if answered[index] else None,
            )
            for index, name in enumerate(self.class_names)
        ]


def score(log_probabilities: NDArray[np.float32], split: Split, class_names: tuple[str, ...]) -> Scores:
    """The row of a picture that was skipped is NaN."""
    rows, scored = np.arange(len(split)), ~np.isnan(log_probabilities[:, 0])
    answers = np.where(scored, log_probabilities.argmax(1), -1)
    return Scores(
        class_names=class_names,
        confusion=confuse(split.labels, answers),
        loss=float(-log_probabilities[rows, split.labels][scored].mean(dtype=np.float64)),
        mistakes=find_mistakes(split.labels, answers, np.exp(log_probabilities[rows, answers])),
    )


def confuse(truths: Classes, answers: Classes) -> Confusion:
    """An answer of -1 is that for a picture that was skipped."""
    return Counter(zip(truths[answers >= 0].tolist(), answers[answers >= 0].tolist(), strict=True))


def find_mistakes(truths: Classes, answers: Classes, confidence: NDArray[np.float32]) -> list[Mistake]:
    wrong = np.flatnonzero((truths != answers) & (answers >= 0))
    return [
        Mistake(
            index=row, truth=int(truths[row]), answer=int(answers[row]), confidence=float(confidence[row])
        )
        for row in wrong[np.argsort(-confidence[wrong], kind="stable")].tolist()
    ]


def macro_f1(confusion: Confusion) -> float:
    """Over the classes that occur as a label or as an answer, as in scikit-learn."""
    given, answered = _totals(confusion)
    counts = sorted((given + answered).items())
    return float(np.mean([2 * confusion[each, each] / count for each, count in counts]))


def _totals(confusion: Confusion) -> tuple[Counter[int], Counter[int]]:
    given, answered = Counter[int](), Counter[int]()
    for (truth, answer), count in confusion.items():
        given[truth] += count
        answered[answer] += count
    return given, answered


def percent(share: float | None, digits: int = 1) -> str:
    return "-" if share is None else f"{share:.{digits}%}"
