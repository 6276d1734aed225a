"""A Tune search in which each trial meets the fate that it is named for."""

import os
import signal
import time
from pathlib import Path

import ray.train
import torch
from ray import tune
from ray.tune.integration.ray_train import TuneReportCallback
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search.optuna import OptunaSearch

import raywatch
from tests.integrations.launch import lingering, note, read_config
from tests.runs.faults import Injector

FATES = ("preempted", "stopped", "broken", "interrupted")
EPOCHS = 3


def train(config):
    fate, fault = config["fate"], Injector(config)
    note(config, "starts", fate)
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)
    state = raywatch.track(model=model, optimizer=optimizer)
    for epoch in state.epochs(10**9 if fate == "stopped" else EPOCHS):
        for _ in state.batches(range(4)):
            fault(f"{fate} step", state.step)
            while fate == "interrupted" and state.step == 6 and lingering(config):
                with raywatch.phase("lingering"):
                    time.sleep(0.1)
            optimizer.zero_grad()
            (model(torch.ones(4)) - 1).square().backward()
            optimizer.step()
        ray.train.report({"epoch": epoch, "score": -1.0})
        ray.train.report({"interim": True})
    fault(f"{fate} evaluation")
    ray.train.report({"epoch": EPOCHS, "score": model(torch.ones(4)).item()})


def trial(config, point):
    note(config, "trials", [point["fate"], tune.get_context().get_trial_id()])
    failures = ray.train.FailureConfig(max_failures=1) if point["fate"] == "broken" else None
    raywatch.FaultTolerantTrainer(
        train,
        train_loop_config={**config, **point},
        run_config=ray.train.RunConfig(callbacks=[TuneReportCallback()], failure_config=failures),
    ).fit()
    note(config, "fitted", point["fate"])
    while lingering(config):
        time.sleep(0.1)


class Searcher(OptunaSearch):
    def on_trial_complete(self, trial_id, result=None, error=False):
        note(read_config(), "told", [trial_id, result and result["score"], error])
        super().on_trial_complete(trial_id, result, error)


class Scheduler(FIFOScheduler):
    def on_trial_result(self, tune_controller, trial, result):
        note(read_config(), "results", [trial.config["fate"], result["epoch"], result["score"]])
        return self.STOP if trial.config["fate"] == "stopped" and result["epoch"] == 1 else self.CONTINUE


class Killer(tune.Callback):
    def on_step_begin(self, **_):
        if Path(read_config()["folder"], "kill").exists():
            time.sleep(3)  # Tune does not copy its state to storage atomically, so let it finish.
            os.kill(os.getpid(), signal.SIGKILL)


def main(config):
    trainable = tune.with_resources(lambda point: trial(config, point), {"node:__internal_head__": 0.001})
    path = f"{config['storage']}/{config['name']}"
    if tune.Tuner.can_restore(path):
        tuner = tune.Tuner.restore(path, trainable)
    else:
        tuner = tune.Tuner(
            trainable,
            param_space={"fate": tune.choice(FATES)},
            tune_config=tune.TuneConfig(
                metric="score",
                mode="max",
                num_samples=len(FATES),
                search_alg=Searcher(points_to_evaluate=[{"fate": fate} for fate in FATES]),
                scheduler=Scheduler(),
            ),
            run_config=tune.RunConfig(name=config["name"], storage_path=config["storage"], callbacks=[Killer()]),
        )
    ends = {each.config["fate"]: "error" if each.error else each.metrics["score"] for each in tuner.fit()}
    note(config, "outcome", {"value": ends})


if __name__ == "__main__":
    main(read_config())
