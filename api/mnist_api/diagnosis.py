"""What each start leaves in the run's folder for `mnist-train why` and the report."""

from pydantic import AwareDatetime

from mnist_api.findings import Finding, RankTime
from mnist_api.model import Record
from mnist_api.worker import Progress

DIAGNOSIS_FORMAT = 1
DIAGNOSIS_SECONDS = 10
"""Between two writes, while the start trains."""


class Diagnosis(Record):
    format_version: int = DIAGNOSIS_FORMAT
    time: AwareDatetime
    reason: str | None = None
    """Why the start ended. Absent while it runs, and after it was killed."""
    message: str | None = None
    progress: Progress | None = None
    findings: list[Finding] = []
    ranks: list[RankTime] = []
    """All of them."""
