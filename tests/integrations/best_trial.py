"""A Tune search that ends by loading its best model."""

import ray.train
import torch
from ray import tune
from ray.tune.integration.ray_train import TuneReportCallback

import raywatch
from tests.integrations.launch import note, read_config
from tests.runs.faults import Injector

VAL_LOSSES = (3.0, 1.0, 2.0, 4.0)


def train(config):
    fault, model = Injector(config), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    state = raywatch.track(model=model, optimizer=optimizer)
    for epoch in state.epochs(len(VAL_LOSSES)):
        for batch in state.batches(range(3)):
            fault("step", state.step)
            model(torch.ones(1)).backward()
            optimizer.step()
            if config["in_loop"] and batch == 2:
                ray.train.report({"epoch": epoch, "val_loss": 10 + VAL_LOSSES[epoch], "bias": model.bias.item()})
        if not config["in_loop"]:
            ray.train.report({"epoch": epoch, "val_loss": VAL_LOSSES[epoch], "bias": model.bias.item()})
            fault("reported", epoch)


def trial(config):
    keeping = ray.train.CheckpointConfig(1, checkpoint_score_attribute="val_loss", checkpoint_score_order="min")
    run_config = ray.train.RunConfig(callbacks=[TuneReportCallback()], checkpoint_config=keeping)
    faults = [] if config["in_loop"] else config["faults"]
    raywatch.FaultTolerantTrainer(train, train_loop_config={**config, "faults": faults}, run_config=run_config).fit()


def bias(row):
    """As reported, and as saved."""
    return [row["bias"], torch.load(f"{row['checkpoint_path']}/model.pt")["bias"].item()]


def main(config):
    results = tune.Tuner(
        lambda point: trial({**config, **point}),
        param_space={"in_loop": tune.grid_search([False, True])},
        run_config=tune.RunConfig(name=config["name"], storage_path=config["storage"]),
    ).fit()
    epochs = results.get_best_result("val_loss", "min", scope="all").metrics_dataframe
    value = {
        "epochs": [each.metrics_dataframe["epoch"].tolist() for each in results],
        "biases": [bias(epochs.loc[epochs["val_loss"].idxmin()]), *(bias(each.metrics) for each in results)],
    }
    note(config, "outcome", {"value": value})


if __name__ == "__main__":
    main(read_config())
