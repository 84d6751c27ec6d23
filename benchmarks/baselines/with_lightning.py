"""ResNet-18 under Lightning with its defaults, on ready tensors."""

import sys
import tempfile

import lightning
import numpy as np
import torch
import torchvision
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.baselines.tutorial import tell

file, batch, steps, device = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
arrays = np.load(file)
images = torch.from_numpy(arrays["x_train"]).permute(0, 3, 1, 2).contiguous().div(255)
data = TensorDataset(images, torch.from_numpy(arrays["y_train"]))


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = torchvision.models.resnet18(num_classes=10)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def on_train_batch_end(self, outputs, *_):
        if self.global_step == 1:
            tell("first step", loss=outputs["loss"].item())
        elif self.global_step == steps:
            tell("trained", images=(steps - 1) * batch, loss=outputs["loss"].item())


with tempfile.TemporaryDirectory() as folder:
    trainer = lightning.Trainer(max_steps=steps, accelerator=device, devices=1, default_root_dir=folder)
    trainer.fit(Classifier(), DataLoader(data, batch, shuffle=True))
