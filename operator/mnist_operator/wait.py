"""`python -m mnist_operator.wait NAMESPACE NAME` follows a run to its end, for `helm test`."""

import asyncio
import sys

from mnist_api.status import Status
from mnist_operator.cluster import ApiError, ApiKind, Cluster


async def follow(namespace: str, name: str) -> bool:
    """Whether the run succeeded."""
    said = None
    async with Cluster.connect() as cluster:
        while True:
            try:
                if (resource := await cluster.get(ApiKind.TRAINING, namespace, name)) is None:
                    print(f"there is no run {name} in namespace {namespace}")
                    return False
                status = Status.model_validate(resource.get("status") or {})
            except ApiError as error:  # a new RoleBinding takes a moment to hold
                print(error, flush=True)
                status = Status()
            if status.phase and (line := f"{status.phase}: {status.message}") != said:
                print(said := line, flush=True)
            if status.finished:
                return status.phase == "Succeeded"
            await asyncio.sleep(1)


if __name__ == "__main__":
    sys.exit(0 if asyncio.run(follow(*sys.argv[1:])) else 1)
