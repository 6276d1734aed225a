"""Trains a Lightning classifier of handwritten digits until it stops improving, then tests the best model.

    python examples/lightning_classifier.py
    python examples/lightning_classifier.py --gpu --workers 4 --storage s3://bucket/runs

While it runs, try `raywatch drill lightning-digits crash`. The 1,797 images come with scikit-learn
(`pip install scikit-learn`). They are from "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak,
UCI Machine Learning Repository.
"""

import argparse
import os
import time
from pathlib import Path

import lightning.pytorch as pl
import ray.train
import torch
from lightning.pytorch.callbacks import EarlyStopping
from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment, prepare_trainer
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy

import raywatch
import raywatch.lightning


class Digits(pl.LightningDataModule):
    def setup(self, stage):
        data = load_digits()
        images = TensorDataset(torch.tensor(data.images).float().unsqueeze(1) / 16, torch.tensor(data.target))
        self.training, self.validation, self.test = random_split(
            images, [1280, 256, 261], torch.Generator().manual_seed(0)
        )

    def train_dataloader(self):
        return DataLoader(self.training, batch_size=32, shuffle=True)  # Lightning deals it among the ranks.

    def val_dataloader(self):
        return DataLoader(self.validation, batch_size=128)


class Classifier(pl.LightningModule):
    def __init__(self, step_s=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Dropout(0.2),
            nn.Linear(32 * 4 * 4, 10),
        )
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def training_step(self, batch, batch_idx):
        images, labels = batch
        time.sleep(self.hparams.step_s)
        loss = nn.functional.cross_entropy(self.net(images), labels)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        self.accuracy.update(self.net(images), labels)
        self.log("accuracy", self.accuracy)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def train(config):
    pl.seed_everything(0)
    trainer = pl.Trainer(
        max_epochs=config["epochs"],
        accelerator="gpu" if config["gpu"] else "cpu",
        devices="auto",
        strategy=RayDDPStrategy(),
        plugins=[RayLightningEnvironment()],
        callbacks=[EarlyStopping("accuracy", mode="max", patience=3)],
        logger=False,
        enable_checkpointing=False,  # Each epoch's checkpoint is reported to Ray, which keeps the best.
        enable_progress_bar=False,
    )
    # The one line that differs from a script for Ray Train: it was trainer.fit(...).
    raywatch.lightning.fit(prepare_trainer(trainer), Classifier(config["step_s"]), datamodule=Digits())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--step-s", type=float, default=0.0, help="a pause in each step, to leave time for a drill")
    parser.add_argument("--name", default="lightning-digits", help="the same name again goes on where the run was")
    parser.add_argument("--storage", default=os.environ.get("RAYWATCH_STORAGE"), help="a folder or bucket for runs")
    parser.add_argument("--gpu", action="store_true", help="give each worker a GPU")
    args = parser.parse_args()

    storage = args.storage and (args.storage if "://" in args.storage else os.path.abspath(args.storage))
    keep = ray.train.CheckpointConfig(num_to_keep=2, checkpoint_score_attribute="accuracy")
    result = raywatch.FaultTolerantTrainer(
        train,
        train_loop_config={"epochs": args.epochs, "step_s": args.step_s, "gpu": args.gpu},
        scaling_config=ray.train.ScalingConfig(num_workers=args.workers, use_gpu=args.gpu),
        run_config=ray.train.RunConfig(name=args.name, storage_path=storage, checkpoint_config=keep),
    ).fit()

    best = result.get_best_checkpoint("accuracy", "max")
    with best.as_directory() as folder:
        model = Classifier.load_from_checkpoint(Path(folder, "checkpoint.ckpt"), map_location="cpu").eval()
    (data := Digits()).setup("test")
    images, labels = data.test[:]
    accuracy = (model.net(images).argmax(1) == labels).float().mean()
    print(f"Finished with accuracy {accuracy:.1%}. The model is in {best.path}")


if __name__ == "__main__":
    main()
