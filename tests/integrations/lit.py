"""A Lightning script."""

import lightning.pytorch as pl
import torch
from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment, prepare_trainer
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import raywatch.lightning
from tests.integrations.launch import launch, note, pace
from tests.runs.faults import Injector

EPOCHS, STEPS_IN_EPOCH = 3, 60
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Module(pl.LightningModule):
    def __init__(self, on_batch):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.on_batch = torch.nn.Linear(2, 1), on_batch

    def training_step(self, batch, _):
        self.on_batch(self.current_epoch, self.global_step, batch.tolist())
        loss = (self.layer(torch.stack([batch.sin(), batch.cos()], 1)) - 1).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def train(config):
    fault = Injector(config)

    def on_batch(epoch, step, samples):
        fault("step", step)
        note(config, f"batches-{fault.rank}", [epoch, step, samples])
        pace(config)

    trainer = pl.Trainer(
        max_epochs=EPOCHS,
        accelerator="cpu",
        devices="auto",
        strategy=RayDDPStrategy(),
        plugins=[RayLightningEnvironment()],
        **QUIET,
    )
    samples = range(4 * STEPS_IN_EPOCH)
    loader = StatefulDataLoader(samples, batch_size=2, sampler=DistributedSampler(samples))
    raywatch.lightning.fit(prepare_trainer(trainer), Module(on_batch), loader)
    return {"step": trainer.global_step, "lr": trainer.optimizers[0].param_groups[0]["lr"]}


if __name__ == "__main__":
    launch(train)
