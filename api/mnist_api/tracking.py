"""Where a run is tracked, and how that is going."""

from typing import Final

from pydantic import Field

from mnist_api.model import Input, Json, ObjectName, Record
from mnist_api.pod import secret_variable

TRACKING_MODULE: Final = "mnist_supervisor.tracking"
USER_VARIABLE: Final = "MLFLOW_TRACKING_USERNAME"
PASSWORD_VARIABLE: Final = "MLFLOW_TRACKING_PASSWORD"
TOKEN_VARIABLE: Final = "MLFLOW_TRACKING_TOKEN"


class Mlflow(Input):
    uri: str = Field(max_length=512, pattern=r"^https?://[^/@?#\s]+(/[^?#\s]*)?$")
    """The tracking server, such as http://mlflow.tracking:5000. A login goes into the Secret, not here."""
    experiment: str = Field(default="Default", min_length=1, max_length=256)
    """The experiment's name. It is created if the server has none of that name."""
    secret_name: ObjectName | None = None
    """A Secret with MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or with MLFLOW_TRACKING_TOKEN.
    On a laptop, those variables are read from the environment."""


class Tracking(Input):
    mlflow: Mlflow
    """Sends the parameters, the history and the result to MLflow, as one run over all restarts."""


class TrackingState(Record):
    run_id: str | None = None
    """MLflow's name for the run."""
    url: str | None = None
    """Its page."""
    error: str | None = None
    """Why MLflow lacks the newest rows. Absent once they are sent."""


def tracking_variables(tracking: Json | None) -> list[Json]:
    """For a spec.tracking. All are optional, since a missing Secret must not keep a run from training."""
    secret = ((tracking or {}).get("mlflow") or {}).get("secretName")
    keys = USER_VARIABLE, PASSWORD_VARIABLE, TOKEN_VARIABLE
    return [secret_variable(key, secret, optional=True) for key in keys] if secret else []
