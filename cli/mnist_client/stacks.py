"""What a run's processes are doing now."""

import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from mnist_api.errors import MnistError
from mnist_api.names import STACKS_MODULE
from mnist_client.kube.connection import Connection
from mnist_client.kube.objects import Pod
from mnist_client.kube.runs import get_run
from mnist_client.kube.workers import ask_worker, running_workers

_AT_ONCE = 16
_ANSWER_SECONDS = 60


class ProcessStack(NamedTuple):
    rank: int
    pid: int
    name: str
    is_rank: bool
    """Otherwise it is another process of that rank, such as a loader's worker."""
    stack: str


@dataclass(frozen=True)
class Stacks:
    processes: list[ProcessStack]
    unanswered: dict[int, str]
    """Why, for each worker that gave none."""

    def equal(self) -> list[list[ProcessStack]]:
        """Ranks before their children, and the rarest stack first, as the odd one is usually the cause."""
        groups = defaultdict(list)
        for each in sorted(self.processes):
            groups[each.is_rank, "" if each.is_rank else each.name, each.stack].append(each)
        return sorted(groups.values(), key=lambda group: (not group[0].is_rank, len(group)))


def read_stacks(cluster: Connection, name: str) -> Stacks:
    pods = list(running_workers(cluster, get_run(cluster, name)).values())
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        answers = dict(zip(pods, pool.map(lambda pod: _ask(cluster, pod), pods), strict=True))
    unanswered = {pod.worker: answer for pod, answer in answers.items() if isinstance(answer, str)}
    if len(unanswered) == len(pods):
        raise MnistError(unanswered[pods[0].worker])
    return Stacks(
        [each for answer in answers.values() if isinstance(answer, list) for each in answer], unanswered
    )


def _ask(cluster: Connection, pod: Pod) -> list[ProcessStack] | str:
    """Or why there is no answer."""
    try:
        with ask_worker(cluster.within(_ANSWER_SECONDS), pod, STACKS_MODULE, what="stacks") as output:
            text = output.read()
        found = [ProcessStack(*(each[field] for field in ProcessStack._fields)) for each in json.loads(text)]
    except MnistError as error:
        return str(error)
    except (ValueError, KeyError, TypeError):
        return f"the answer of pod {pod.name} cannot be read: use a plugin of the operator's version"
    return found or f"pod {pod.name} has no rank running: try again once it has started them"
