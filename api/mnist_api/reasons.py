"""Every value of status.reason. docs/troubleshooting.md explains each."""

from enum import StrEnum


class Reason(StrEnum):
    # On the way.
    CREATING = "Creating"
    QUEUED = "Queued"
    SCHEDULING = "Scheduling"
    STARTING_WORKERS = "StartingWorkers"
    TRAINING = "Training"
    SUSPENDED = "Suspended"
    COMPLETED = "Completed"

    # BLOCKING: not moving until something is mended.
    INVALID_SPEC = "InvalidSpec"
    CREATE_REFUSED = "CreateRefused"
    PODS_REFUSED = "PodsRefused"
    UNSCHEDULABLE = "Unschedulable"
    IMAGE_PULL_FAILED = "ImagePullFailed"
    SECRET_MISSING = "SecretMissing"
    CONFIG_MAP_MISSING = "ConfigMapMissing"
    CLAIM_MISSING = "ClaimMissing"
    CLAIM_UNBOUND = "ClaimUnbound"
    CLAIM_NOT_SHARED = "ClaimNotShared"
    POD_SETUP_FAILED = "PodSetupFailed"
    RENDEZVOUS_PENDING = "RendezvousPending"
    WORKER_SILENT = "WorkerSilent"
    DEACTIVATED = "Deactivated"

    # UNCHARGED: an attempt ended, and does not count towards maxRestarts.
    EVICTED = "Evicted"
    NODE_LOST = "NodeLost"
    INTERRUPTED = "Interrupted"
    NODE_REFUSED = "NodeRefused"
    SPEC_CHANGED = "SpecChanged"
    START_TIMEOUT = "StartTimeout"
    YIELDED = "Yielded"
    NON_FINITE = "NonFinite"
    RESIZED = "Resized"
    MOVED = "Moved"

    # CHARGED: an attempt ended, and counts towards maxRestarts.
    EXCEPTION = "Exception"
    KILLED = "Killed"
    OUT_OF_MEMORY = "OutOfMemory"
    GPU_OUT_OF_MEMORY = "GpuOutOfMemory"
    STALLED = "Stalled"
    PEER_LOST = "PeerLost"
    RENDEZVOUS_TIMEOUT = "RendezvousTimeout"
    STORAGE_FAILED = "StorageFailed"
    GPU_UNAVAILABLE = "GpuUnavailable"

    # PERMANENT: the run failed, and a retry would not help.
    INVALID_CONFIG = "InvalidConfig"
    INVALID_DATA = "InvalidData"
    CHECKPOINT_REFUSED = "CheckpointRefused"
    NON_FINITE_LOSS = "NonFiniteLoss"
    ACCURACY_TOO_LOW = "AccuracyTooLow"
    DEADLINE_EXCEEDED = "DeadlineExceeded"


def _group(first: Reason, last: Reason) -> frozenset[Reason]:
    """The reasons from `first` to `last`, in the order above."""
    reasons = list(Reason)
    return frozenset(reasons[reasons.index(first) : reasons.index(last) + 1])


BLOCKING = _group(Reason.INVALID_SPEC, Reason.DEACTIVATED)
UNCHARGED = _group(Reason.EVICTED, Reason.MOVED)
PLANNED = frozenset({Reason.SPEC_CHANGED, Reason.RESIZED, Reason.MOVED})
CHARGED = _group(Reason.EXCEPTION, Reason.GPU_UNAVAILABLE)
PERMANENT = _group(Reason.INVALID_CONFIG, Reason.DEADLINE_EXCEEDED)
