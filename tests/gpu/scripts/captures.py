"""Captures a CUDA graph, slowly, while numbers that it has logged are on their way from the GPU.

On the CPU, as a rehearsal, the graph is a plain function.
"""

import sys
import time

import torch

import mnist_runtime as run

device = torch.device(sys.argv[1])
total = torch.zeros((), device=device)


def add_one():
    total.add_(1)


add_one()
run.log(before=total)
replay = add_one
if device.type == "cuda":
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    torch.cuda._sleep(10**9)  # cycles, so the next number arrives during the capture
    run.log(pending=total)
    # Not torch.cuda.graph(), which would first wait for that number.
    with torch.cuda.stream(stream):
        graph.capture_begin()
        add_one()
        run.log(captured=total)
        time.sleep(2)  # the runtime's thread looks ten times a second
        graph.capture_end()
    replay = graph.replay
else:
    run.log(pending=total)
for _ in range(4):
    replay()
run.log(after=total)
