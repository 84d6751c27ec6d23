"""The rounded figures that `kubectl get` shows. One that a script does not give stays empty."""

from mnist_api.findings import Finding
from mnist_api.result import Result
from mnist_api.status import Display, Status
from mnist_api.worker import Progress


def display(status: Status, workers: int) -> Display:
    progress = _at_the_end(status.result) if status.result else status.progress or Progress()
    rate, eta = progress.steps_per_second, progress.eta_seconds
    if rate is None and eta and eta >= 1:  # a recipe's trainer gives only the time left
        rate = (progress.total_steps - progress.step) / eta
    return Display(
        ready=f"{status.ready_workers}/{workers}",
        epoch=_part(progress.epoch, progress.total_epochs),
        step=_part(progress.step, progress.total_steps),
        steps_per_second=_rate(rate),
        loss=_shown("{:.3g}", progress.loss),
        accuracy=_shown("{:.2%}", progress.accuracy),
        eta=None if eta is None else _duration(eta),
        throughput=_shown("{:,.0f}/s", progress.samples_per_second),
        finding=finding_name(status.findings[0]) if status.findings else None,
    )


def finding_name(finding: Finding) -> str:
    return f"{finding.kind} on {finding.node}" if finding.node else str(finding.kind)


def _at_the_end(result: Result) -> Progress:
    return Progress().replace(
        epoch=result.epochs or 0,
        total_epochs=result.epochs or 0,
        step=result.steps,
        steps_per_second=result.steps / result.train_seconds if result.train_seconds > 0 else None,
        loss=result.train_loss,
        accuracy=result.accuracy,
        samples_per_second=result.samples_per_second,
    )


def _part(done: int, total: int) -> str | None:
    return f"{done}/{total}" if total else str(done) if done else None


def _rate(rate: float | None) -> str | None:
    if rate is None or rate <= 0:
        return None
    return f"{rate:.0f}" if rate >= 10 else f"{rate:.2g}"


def _shown(form: str, value: float | None) -> str | None:
    return None if value is None else form.format(value)


def _duration(seconds: float) -> str:
    """The two largest units, as kubectl writes an age."""
    minutes, second = divmod(max(0, round(seconds)), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}d{hour}h"
    if hours:
        return f"{hours}h{minute}m"
    return f"{minutes}m{second}s" if minutes else f"{second}s"
