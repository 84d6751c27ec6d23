"""The verdict on a resume: whether the steps that were taken again came out as they did the first time."""

from typing import Literal, get_args

from mnist_api.model import Record

Verdict = Literal["Exact", "Unchecked", "Rounding", "Differs"]
"""From the best to the worst."""
DIFFERS_EVENT = "ResumeDiffers"


class Resume(Record):
    verdict: Verdict
    """Exact. Rounding, after a change of size or with kernels that are not deterministic. Differs.
    Or Unchecked, if no step was taken twice."""
    step: int
    """The step that the run went on from."""
    message: str = ""
    """For Differs, what differed first. Else why the verdict is not Exact."""

    @property
    def difference(self) -> str:
        """For Differs."""
        return f"the resume from step {self.step} differs from the first time, beginning with {self.message}"

    @property
    def warning(self) -> str:
        return f"{self.difference}: {remedy(self.message)}"


def remedy(difference: str) -> str:
    if difference.startswith("the batch"):
        return "keep what decides the data in attributes of the sampler or the data set, and seed it"
    return (
        "put all that carries over from step to step into the `state` of steps(), "
        "or into a model's get_extra_state(), and seed all that is random"
    )


def worst(known: Resume | None, new: Resume | None) -> Resume | None:
    """Of two alike, the first that differs, and else the later."""
    if known is None or new is None:
        return known or new
    order = get_args(Verdict)
    is_better = order.index(new.verdict) < order.index(known.verdict)
    return known if is_better or known.verdict == "Differs" else new
