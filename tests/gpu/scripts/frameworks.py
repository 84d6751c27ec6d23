"""Frameworks with the settings that they take only on a GPU. What to train is named FRAMEWORK-VARIANT."""

import os

import torch
from common import BATCH, DEVICE, KIND, RANKS, STEPS, be_deterministic, loss_of, network, tell_weights, tick
from torch.utils.data import DataLoader, DistributedSampler

import mnist_runtime as run

OUTPUT = os.environ["MNIST_OUTPUT_DIR"]


def rows():
    return torch.randn(10 * BATCH * RANKS, 8, generator=torch.Generator().manual_seed(0))


def zero(stage, precision):
    settings = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**6}
    scaler = {"initial_scale_power": 17, "loss_scale_window": 4} if precision == "fp16" else {}
    return {
        "train_micro_batch_size_per_gpu": BATCH,
        "zero_optimization": settings | {"allgather_bucket_size": 10**6},
        precision: {"enabled": True} | scaler,
    }


def with_trainer(variant):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    layers = {"transformer_layer_cls_to_wrap": ["GPT2Block"]}
    options = {
        "plain": {},
        "fp16": {"fp16": True},
        "lora": {"bf16": True},
        "fsdp1": {"bf16": True, "fsdp": "full_shard auto_wrap", "fsdp_config": layers | {"version": 1}},
        "fsdp2": {"bf16": True, "fsdp": "full_shard auto_wrap", "fsdp_config": layers | {"version": 2}},
        "zero2": {"fp16": True, "deepspeed": zero(2, "fp16")},
        "zero3": {"bf16": True, "deepspeed": zero(3, "bf16")},
    }[variant]
    arguments = TrainingArguments(
        OUTPUT,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        learning_rate=0.003,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=16, n_embd=16, n_layer=1, n_head=2))
    model.transformer.register_forward_pre_hook(lambda *_: tick())
    if variant == "lora":
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=4, lora_dropout=0.1, fan_in_fan_out=True))
    words = [{"input_ids": each, "labels": each} for each in (rows().abs() * 5).long().tolist()]
    trainer = Trainer(model, arguments, train_dataset=words)
    trainer.train()
    return trainer.model


def with_lightning(variant):
    import lightning
    from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy

    class Sum(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = network()

        def configure_model(self):
            if variant == "fsdp2":
                torch.distributed.fsdp.fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            tick()
            self.log("train_loss", loss := loss_of(self.layers, batch), on_epoch=True, sync_dist=True)
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]

    strategy, precision = {
        "plain": lambda: ("auto", None),
        "fp16": lambda: ("auto", "16-mixed"),
        "fsdp1": lambda: (FSDPStrategy(auto_wrap_policy={torch.nn.Linear}), "16-mixed"),
        "fsdp2": lambda: (ModelParallelStrategy(RANKS, 1), "bf16-mixed"),
        "zero2": lambda: (DeepSpeedStrategy(config=zero(2, "fp16")), "16-true"),
        "zero3": lambda: (DeepSpeedStrategy(config=zero(3, "bf16")), "bf16-true"),
    }[variant]()
    trainer = lightning.Trainer(
        strategy=strategy,
        precision=precision,
        max_steps=STEPS,
        default_root_dir=OUTPUT,
        enable_progress_bar=False,
    )
    trainer.fit(model := Sum(), DataLoader(rows(), BATCH, shuffle=True))
    return model


def with_accelerate(variant):
    from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin

    options = {
        "plain": dict,
        "fp16": lambda: {"mixed_precision": "fp16"},
        "fsdp1": lambda: {"fsdp_plugin": FullyShardedDataParallelPlugin(fsdp_version=1)},
        "fsdp2": lambda: {"fsdp_plugin": FullyShardedDataParallelPlugin(fsdp_version=2)},
        "zero1": lambda: {"deepspeed_plugin": DeepSpeedPlugin(zero_stage=1)},
    }[variant]()
    accelerator, model = Accelerator(**options), network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.7)
    loader = DataLoader(rows(), BATCH, shuffle=True)
    model, optimizer, schedule, loader = accelerator.prepare(model, optimizer, schedule, loader)
    for _, batch in run.steps(loader, max_steps=STEPS):
        tick()
        accelerator.backward(loss_of(model, batch))
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model


def with_deepspeed(variant):
    import deepspeed

    stage, precision = int(variant[0]), variant[2:]
    model, data = network(), rows().to({"fp16": torch.float16, "bf16": torch.bfloat16}[precision])
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=zero(stage, precision))
    for _, batch in run.steps(DataLoader(data, BATCH, sampler=DistributedSampler(data)), max_steps=STEPS):
        tick()
        engine.backward(loss_of(engine, batch.to(DEVICE)))
        engine.step()
    return model


be_deterministic()
torch.manual_seed(0)
framework, _, chosen = KIND.partition("-")
tell_weights(globals()[f"with_{framework}"](chosen))
