"""`kubectl mnist`, the plugin: flags and display over `mnist_client`. See docs/plugin.md."""

import importlib
import sys

# Modules that were here, and still answer to their names here.
_MOVED = {
    "dashboard": "mnist_client.dashboard",
    "fields": "mnist_api.fields",
    **{name: f"mnist_client.cluster.{name}" for name in ("nodes", "pods")},
    **{
        f"{package}.{name}": f"mnist_client.{package}.{name}"
        for package, names in {
            "check": ("blame", "finding", "manifest", "pool", "rounds", "verdict"),
            "fetch": ("archive", "destination", "reader", "source"),
            "submit": ("code", "data", "dataset", "project", "source"),
        }.items()
        for name in names
    },
}
for _old, _new in _MOVED.items():
    _parent, _, _name = f"{__name__}.{_old}".rpartition(".")
    _module = sys.modules[f"{_parent}.{_name}"] = importlib.import_module(_new)
    setattr(importlib.import_module(_parent), _name, _module)
