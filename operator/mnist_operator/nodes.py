"""Which nodes exist and which are ready, where the operator may read them."""

from collections.abc import Callable, Mapping

from mnist_api.model import Json
from mnist_operator.observed import NodeState


class Nodes:
    """A node never goes back to an older version. `on_change` hears of each that fails, returns or goes."""

    def __init__(self, on_change: Callable[[str], None]) -> None:
        self._on_change = on_change
        self._nodes: dict[str, NodeState] = {}
        self._versions: dict[str, int] = {}
        self.readable = False
        """An operator that is confined to some namespaces may have no right to nodes."""

    @property
    def by_name(self) -> Mapping[str, NodeState] | None:
        return self._nodes if self.readable else None

    def put(self, resource: Json) -> None:
        name, version = resource["metadata"]["name"], int(resource["metadata"]["resourceVersion"])
        if version <= self._versions.get(name, 0):
            return
        known, node = self._nodes.get(name), NodeState.parse(resource)
        self._nodes[name], self._versions[name] = node, version
        if node.ready != (known is None or known.ready):
            self._on_change(name)

    def remove(self, name: str) -> None:
        if self._nodes.pop(name, None):
            del self._versions[name]
            self._on_change(name)

    def keep_only(self, listed: set[str], version: int) -> None:
        """Drops what a listing at `version` should have held."""
        for name in self._nodes.keys() - listed:
            if self._versions[name] <= version:
                self.remove(name)
