"""What does the run's claim allow?"""

from mnist_api.reasons import Reason
from mnist_api.status import Status
from mnist_operator.observed import Claim
from mnist_operator.policies.cause import Cause
from mnist_operator.training import Training

SHARE = "use a ReadWriteMany claim or S3"
DETACHING = (
    "from a lost node Kubernetes detaches it after six minutes, or at once if that node is deleted or "
    "tainted node.kubernetes.io/out-of-service"
)


def claim_obstacle(training: Training, claim: Claim | None) -> Cause | None:
    """What rules out an attempt before it has any pods."""
    # A new claim in place of one that held checkpoints would begin the run again.
    to_create = claim is None and training.storage.claim_template and not training.status.saved_step
    missing = None if to_create else claim_missing(training, claim)
    return missing or _for_one_pod(training, claim) or without_class(training, claim)


def without_class(training: Training, claim: Claim | None) -> Cause | None:
    """The API server gives a claim the default class, as soon as there is one."""
    if claim is None or claim.has_class or claim.bound or not training.storage.claim_template:
        return None
    message = (
        f"the cluster has no default storage class, so claim {training.claim_name} gets no volume: make one "
        "of `kubectl get storageclass` the default, or apply a new run whose spec.storage has "
        "claimTemplate.storageClassName, claimName, s3, or none to keep nothing"
    )
    return Cause(Reason.CLAIM_UNBOUND, message)


def with_serving(training: Training, status: Status, claim: Claim | None) -> Status:
    """Decides how an attempt that has no pods yet reaches the claim. One worker simply mounts it."""
    allowed = claim.may_be_served if claim else training.makes_served_claim
    if status.storage and allowed and training.defaults.serves_claims and needs_one_node(training, claim):
        return status.replace(storage=status.storage.replace(served=True))
    return status


def awaits_code(training: Training) -> bool:
    """Its code or data is to be on its own claim, so it is suspended until someone has put that there."""
    code, status = training.spec.code, training.status
    uploaded = (code and code.path and "://" not in code.path) or training.spec.recipe.uploads
    on_claim = uploaded and training.storage.claim_template
    return bool(on_claim and training.spec.suspend and status.start_time is None)


def claim_missing(training: Training, claim: Claim | None) -> Cause | None:
    name, step = training.claim_name, training.status.saved_step
    if name is None or (claim and not claim.deleting):
        return None
    if claim:
        fact = f"claim {name} is being deleted, and goes with the last pod that uses it, an ended one too"
    else:
        fact = f"there is no claim {name} in namespace {training.namespace}"
    if step:
        fix = "restore it under that name, or apply a new run to start from step 0"
        return Cause(Reason.CLAIM_MISSING, f"{fact}; it held the checkpoint of step {step}: {fix}")
    fix = "delete those pods, and create it again" if claim else "create it"
    return Cause(Reason.CLAIM_MISSING, f"{fact}: {fix}")


def _for_one_pod(training: Training, claim: Claim | None) -> Cause | None:
    if not needs_one_node(training, claim) or set(_access_modes(training, claim)) != {"ReadWriteOncePod"}:
        return None
    fact = f"claim {training.claim_name} is ReadWriteOncePod, so only one worker can mount it"
    return Cause(Reason.CLAIM_NOT_SHARED, f"{fact}: {SHARE}, or one worker")


def serves_one_node(training: Training, claim: Claim | None) -> bool:
    is_mounted = training.claim_name is not None and not training.is_served
    return is_mounted and not is_shared(training, claim)


def is_shared(training: Training, claim: Claim | None) -> bool:
    return "ReadWriteMany" in _access_modes(training, claim)


def needs_one_node(training: Training, claim: Claim | None) -> bool:
    return training.spec.workers > 1 and serves_one_node(training, claim)


def _access_modes(training: Training, claim: Claim | None) -> tuple[str, ...]:
    template = training.storage.claim_template
    return claim.access_modes if claim else tuple(template.access_modes) if template else ()
