"""Fine-tuning as one would write it with timm: AdamW, one cycle, and timm's own transforms."""

import sys

import timm
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

folder, name, epochs = sys.argv[1], sys.argv[2].removeprefix("timm/"), int(sys.argv[3])
torch.manual_seed(int(sys.argv[4]))
model = timm.create_model(name, pretrained=True, num_classes=len(ImageFolder(f"{folder}/train").classes))
config = timm.data.resolve_model_data_config(model)
changing = timm.data.create_transform(**config, is_training=True, scale=(0.35, 1), color_jitter=None)
train = DataLoader(ImageFolder(f"{folder}/train", changing), 32, shuffle=True)
test = ImageFolder(f"{folder}/test", timm.data.create_transform(**config))
optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.001, total_steps=epochs * len(train))
for _ in range(epochs):
    for images, labels in train:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        schedule.step()
model.eval()
with torch.no_grad():
    print(
        sum(int((model(images).argmax(1) == labels).sum()) for images, labels in DataLoader(test, 16))
        / len(test)
    )
