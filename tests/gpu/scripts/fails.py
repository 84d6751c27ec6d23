"""Unchanged. After three steps it does on its GPU what its argument says."""

import sys

import torch

model = torch.nn.Embedding(4, 4).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(6):
    index = torch.zeros(1, dtype=torch.long, device="cuda")
    if step == 3 and sys.argv[1] == "memory":
        torch.empty(1 << 40, device="cuda")
    if step == 3 and sys.argv[1] == "index":
        index += 4
    if step == 3 and sys.argv[1] == "endless kernel":
        torch.cuda._sleep(10**12)
    loss = model(index).sum()
    loss.backward()
    optimizer.step()
    loss.item()
