"""Unchanged. Rank 1 never comes to an all-reduce, and rank 0 then waits for its GPU with a lock held."""

import ctypes
import sys
import threading
import time

import torch
import torch.distributed as dist

dist.init_process_group("nccl")
total = torch.ones(1, device="cuda")
optimizer = torch.optim.SGD([total], 0.1)
for _ in range(3):
    dist.all_reduce(total)
    optimizer.step()
    time.sleep(0.2)
if dist.get_rank() == 1:
    threading.Event().wait()
dist.all_reduce(total)
if sys.argv[1] == "new kernel":  # CUDA loads it now, and for that waits until the device is idle
    total.erfinv().cumsum(0).sort()
else:
    ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize()
total.item()
