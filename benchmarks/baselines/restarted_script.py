"""A small DDP script with steps() that builds its model with the named library. It prints when steps end."""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import mnist_runtime as run

torch.manual_seed(0)
if sys.argv[1] == "torchvision":
    from torchvision.models import squeezenet1_1

    network, inputs = squeezenet1_1(num_classes=10), torch.randn(512, 3, 32, 32)
else:
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
    network = BertForSequenceClassification(BertConfig(vocab_size=1000, num_labels=10, **sizes))
    inputs = torch.randint(1000, (512, 16))

dist.init_process_group("gloo")
data = TensorDataset(inputs, torch.randint(10, (len(inputs),)))
loader = DataLoader(data, 4, sampler=DistributedSampler(data))
model = nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
for _, (x, y) in run.steps(loader, epochs=10_000, state={"model": model, "optimizer": optimizer}):
    scores = model(x)
    loss = nn.functional.cross_entropy(getattr(scores, "logits", scores), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if dist.get_rank() == 0:
        print(f"a step ended at {time.time():.3f}", flush=True)
    time.sleep(0.1)  # as a host does while its GPU works
