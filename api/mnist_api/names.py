"""Names of the resource, of a trainer pod's labels, variables, ports and routes, and of a run's files."""

import hashlib
from typing import Final

GROUP: Final = "training.mnist.dev"
VERSION: Final = "v1"
API_VERSION: Final = f"{GROUP}/{VERSION}"
KIND: Final = "MnistTraining"
PLURAL: Final = "mnisttrainings"
SHORT_NAME: Final = "mnist"

NAME_LABEL: Final = f"{GROUP}/name"
UID_LABEL: Final = f"{GROUP}/uid"
ATTEMPT_LABEL: Final = f"{GROUP}/attempt"
SPARE_LABEL: Final = f"{GROUP}/spare"  # on what only holds room for a missing worker
SERVED_LABEL: Final = f"{GROUP}/served"  # "true" on a claim that several workers reach through a server
SWEEP_LABEL: Final = f"{GROUP}/sweep"
SWEEP_ANNOTATION: Final = f"{GROUP}/sweep-values"  # JSON: what the run has for each thing that is varied
INDEX_ANNOTATION: Final = "batch.kubernetes.io/job-completion-index"
ARGO_KEEP: Final = {"argocd.argoproj.io/sync-options": "Prune=false,Delete=false"}
GPU_RESOURCE: Final = "nvidia.com/gpu"

CONTAINER: Final = "trainer"
SUPERVISOR_CONTAINER: Final = "supervisor"  # the init container that copies it into a script's pod
RENDEZVOUS_PORT: Final = 29500
METRICS_PORT: Final = 9090
METRICS_PORT_NAME: Final = "metrics"
SERVER_PORT: Final = 29600
TERMINATION_LOG: Final = "/dev/termination-log"

METRICS_ROUTE: Final = "/metrics"
PROGRESS_ROUTE: Final = "/progress"
HEALTH_ROUTE: Final = "/healthz"
READY_ROUTE: Final = "/readyz"  # 200 once all workers have met

ASSIGNMENT_VARIABLE: Final = "MNIST_ASSIGNMENT"
SERVER_VARIABLE: Final = "MNIST_CLAIM_SERVER"  # host:port, where the run's claim is served and not mounted
SERVER_TOKEN_VARIABLE: Final = "MNIST_CLAIM_TOKEN"
DATA_DIR_VARIABLE: Final = "MNIST_DATA_DIR"
POD_IP_VARIABLE: Final = "POD_IP"
NODE_NAME_VARIABLE: Final = "MNIST_NODE_NAME"
DISK_LIMIT_VARIABLE: Final = "MNIST_DISK_LIMIT"
CPU_REQUEST_VARIABLE: Final = "MNIST_CPU_REQUEST"  # whole cores, rounded up; 0 without a request
OUTPUT_DIR_VARIABLE: Final = "MNIST_OUTPUT_DIR"  # for a script: the run's work folder
CODE_MOUNT: Final = "/mnt/code"
CODE_DIR_VARIABLE: Final = "MNIST_CODE_DIR"  # where the code's ConfigMap is, if not at CODE_MOUNT

SUPERVISOR_MODULE: Final = "mnist_supervisor"
SERVER_MODULE: Final = "mnist_supervisor.claim_server"
STACKS_MODULE: Final = "mnist_supervisor.ranks.ask_stacks"
PROFILE_MODULE: Final = "mnist_supervisor.ranks.ask_profile"
MOST_PROFILED_STEPS: Final = 200

MANIFEST_FILE: Final = "manifest.yaml"
MODEL_FILE: Final = "model.pt"
CARD_FILE: Final = "model.json"
SCORES_FILE: Final = "scores.json"
MODEL_CODE_FILE: Final = "model-code.zip"
MODEL_FILES: Final = (MODEL_FILE, CARD_FILE, SCORES_FILE, MODEL_CODE_FILE)
RESULT_FILE: Final = "result.json"
REPORT_FILE: Final = "report.html"
LOCK_FILE: Final = "requirements.lock"
COMPILE_CACHE_FILE: Final = ".compile-cache-1.tar.gz"  # the number is its format's
IDENTITY_FILE: Final = ".identity.json"
RECORD_FILE: Final = ".run-files.json"
WORK_MARKER: Final = ".work-filled"  # says that work/ is a script's, and has its code
WORK_FOLDER: Final = "work"
GENERATIONS_FOLDER: Final = ".work"
JOURNALS_FOLDER: Final = ".work-undo-1"  # the number is its format's
CHECKPOINTS_FOLDER: Final = "checkpoints"
HISTORY_FOLDER: Final = "history"
DIAGNOSIS_SUFFIX: Final = ".diagnosis.json"  # after a start's name, in HISTORY_FOLDER
LOGS_FOLDER: Final = "logs"
EVENTS_FOLDER: Final = "tensorboard"


def name_label(name: str) -> str:
    """The value of NAME_LABEL, which for a long name is its start and a hash."""
    return name if len(name) <= 63 else f"{name[:54]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def run_folder(namespace: str, name: str, uid: str) -> str:
    return f"{namespace}/{name[:200]}-{uid}"  # a file name holds 255 bytes
