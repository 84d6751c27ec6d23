"""How a script's pod gets the supervisor: from its own image, or from an init container."""

from mnist_api.merge import merge
from mnist_api.model import Json
from mnist_api.names import CONTAINER, SUPERVISOR_CONTAINER, SUPERVISOR_MODULE
from mnist_api.pod import literal, trainer_among
from mnist_operator.settings import Defaults

_MOUNT = "/mnt/supervisor"
# Isolated, because the PYTHON variables and the working directory are the script's.
_ARGUMENTS = ["-I", "-u", "-X", "utf8", "-m", SUPERVISOR_MODULE]
# Through its own loader it needs nothing of the image, and sets no variable that the script would inherit.
# See hack/images/portable_python.py. GKE mounts the GPU driver, and with it NVML, under /usr/local/nvidia.
_COPIED_PYTHON = [
    f"{_MOUNT}/lib/ld.so",
    *("--library-path", f"{_MOUNT}/lib:/usr/local/nvidia/lib64"),
    f"{_MOUNT}/bin/python",
]


def with_supervisor(template: Json, defaults: Defaults) -> Json:
    """Under the finished template, since that has the last word on the image, and on all that is set here."""
    trainer = trainer_among(template["spec"]["containers"])
    has_one = defaults.image_has_supervisor and trainer.get("image") == defaults.image
    if has_one or defaults.supervisor_image is None:
        ours: Json = {"containers": [{"name": CONTAINER, "command": ["python", *_ARGUMENTS]}]}
    else:
        ours = _with_init_container(trainer, defaults)
    return merge({"spec": ours}, template)


def _with_init_container(trainer: Json, defaults: Defaults) -> Json:
    mount = {"name": SUPERVISOR_CONTAINER, "mountPath": _MOUNT}
    copier = {
        "name": SUPERVISOR_CONTAINER,
        "image": defaults.supervisor_image,
        "imagePullPolicy": defaults.image_pull_policy,
        "args": [_MOUNT],
        "resources": _cpu_and_memory(trainer.get("resources")),
        "securityContext": trainer.get("securityContext"),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [mount],
    }
    main = {
        "name": CONTAINER,
        "command": [*_COPIED_PYTHON, *_ARGUMENTS],
        # torch names its cache for the user, whom another image's /etc/passwd does not know.
        "env": [literal("USER", "mnist")],
        "volumeMounts": [mount | {"readOnly": True}],
    }
    return {
        "initContainers": [merge({}, copier)],
        "containers": [main],
        "volumes": [{"name": SUPERVISOR_CONTAINER, "emptyDir": {}}],
    }


def _cpu_and_memory(resources: object) -> Json:
    """The trainer's own satisfy a quota, and change neither the pod's size nor its quality of service."""
    return {
        kind: {name: amounts[name] for name in ("cpu", "memory", "ephemeral-storage") if name in amounts}
        for kind, amounts in (resources.items() if isinstance(resources, dict) else ())
        if isinstance(amounts, dict)
    }
