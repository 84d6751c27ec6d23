"""The earlier name of `mnist_client.trainings`."""

from mnist_client.trainings import *  # noqa: F403
from mnist_client.trainings import Training as Run  # noqa: F401
