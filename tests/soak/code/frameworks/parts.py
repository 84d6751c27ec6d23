"""What these scripts share. Each takes the seconds that a batch is to last, and writes `weights-RANK.txt`."""

import hashlib
import os
import sys
import time
from pathlib import Path

import torch
from torch import nn

STEPS, ACCUMULATION, BATCH, EPOCHS = 200, 2, 4, 4
RANKS = int(os.environ["WORLD_SIZE"])
SAMPLES = STEPS // EPOCHS * ACCUMULATION * BATCH * RANKS


def pace(module):
    def wait(layer, _):
        if layer.training and not Path("hurry").exists():
            time.sleep(float(sys.argv[1]))

    module.register_forward_pre_hook(wait)
    return module


def network():
    return pace(nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1)))


class Sums(torch.utils.data.Dataset):
    def __init__(self, size=SAMPLES):
        self.rows = torch.randn(size, 8)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, at):
        return self.rows[at] + 0.1 * torch.randn(8)


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch), batch.sum(1, keepdim=True))


def counting(size):
    return [{"input_ids": [(start + at) % 28 + 4 for at in range(12)]} for start in range(size)]


def tokenizer():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = ["[PAD]", "[UNK]", "[MASK]", "[END]", *map(str, range(28))]
    inner = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "[UNK]"))
    names = {"pad_token": "[PAD]", "unk_token": "[UNK]", "mask_token": "[MASK]", "eos_token": "[END]"}
    return PreTrainedTokenizerFast(tokenizer_object=inner, **names)


def _without_padding(parameter):
    """ZeRO 3 may leave the end of the last rank's shard as it finds it."""
    shard = parameter.ds_tensor
    return shard[: max(0, parameter.ds_numel - int(os.environ["RANK"]) * len(shard))]


def write_weights(model):
    own = (_without_padding(each) if hasattr(each, "ds_tensor") else each for each in model.parameters())
    digest = hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in own)).hexdigest()
    Path(f"weights-{os.environ['RANK']}.txt").write_text(digest)
