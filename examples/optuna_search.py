"""Optuna chooses the settings, the client runs them, and a run that falls behind is ended early.

pip install optuna, then: python examples/optuna_search.py [--local]
"""

import argparse
import time

import optuna

from mnist_client import Client

POLL_SECONDS = 5


def make_study():
    return optuna.create_study(direction="maximize", pruner=optuna.pruners.MedianPruner(n_startup_trials=1))


def objective(client, trial, **options):
    run = client.submit(
        lr=trial.suggest_float("lr", 1e-6, 1e-1, log=True),
        weight_decay=trial.suggest_float("weight_decay", 1e-3, 0.3, log=True),
        validation_fraction=0.1,
        labels={"optuna-trial": str(trial.number)},
        **options,
    )
    trial.set_user_attr("run", run.name)
    reported = 0
    while True:
        ended = run.status.finished  # before the history, so that its last rows are not missed
        scores = [row["validation_accuracy"] for row in run.history() if "validation_accuracy" in row]
        for epoch in range(reported, len(scores)):
            trial.report(scores[epoch], epoch)
        reported = len(scores)
        if ended:
            return run.result.validation_accuracy if run.result else float("nan")  # a failed trial
        if trial.should_prune():
            run.delete(files=True)
            raise optuna.TrialPruned
        time.sleep(POLL_SECONDS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--local", action="store_true", help="train on this machine, not on the cluster")
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--at-once", type=int, default=2)
    flags = parser.parse_args()
    client, study = Client.local() if flags.local else Client(), make_study()
    study.optimize(
        lambda trial: objective(client, trial, epochs=10), n_trials=flags.trials, n_jobs=flags.at_once
    )
    print(
        f"{study.best_trial.user_attrs['run']} is the best, with {study.best_params}: {study.best_value:.2%}"
    )


if __name__ == "__main__":
    main()
