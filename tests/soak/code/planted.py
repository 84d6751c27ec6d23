"""The same training as an unchanged script, with steps(), under the Trainer and under Lightning."""

import os
from pathlib import Path

import plant
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler

STYLE, STEPS, WORKERS = (plant.PLAN[name] for name in ("style", "steps", "loader_workers"))
WORK = Path(os.environ["MNIST_OUTPUT_DIR"])
torch.manual_seed(0)
net, samples = plant.Net(), plant.Samples(STEPS * 2 * int(os.environ["WORLD_SIZE"]))


def own_loop():
    dist.init_process_group("gloo")
    plant.before_training()
    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    loader = DataLoader(samples, 2, sampler=DistributedSampler(samples, shuffle=False), num_workers=WORKERS)
    if STYLE == "steps":
        import mnist_runtime as run

        batches = run.steps(loader)
    else:
        batches = enumerate(loader)
    for _, batch in batches:
        optimizer.zero_grad()
        cross_entropy(model(batch["x"]), batch["labels"]).backward()
        optimizer.step()


def with_trainer():
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, x, labels):
            return {"loss": cross_entropy(self.net(x), labels)}

    quiet = {"save_strategy": "no", "use_cpu": True, "disable_tqdm": True, "report_to": "none"}
    arguments = TrainingArguments(
        WORK, num_train_epochs=1, per_device_train_batch_size=2, dataloader_num_workers=WORKERS, **quiet
    )
    Trainer(Model(), arguments, train_dataset=samples).train()


def with_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            return cross_entropy(self.net(batch["x"]), batch["labels"])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", max_epochs=1, **quiet)
    trainer.fit(Model(), DataLoader(samples, 2, num_workers=WORKERS))


{"trainer": with_trainer, "lightning": with_lightning}.get(STYLE, own_loop)()
if os.environ["RANK"] == "0":
    print("weights", torch.cat([each.flatten() for each in net.parameters()]).tolist())
