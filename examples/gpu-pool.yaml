# Two nodes with four GPUs each: eight processes, with 64 images each in a step.
# Without GPUs, this trains the same recipe in the same shape:
#   mnist-train -f examples/gpu-pool.yaml --gpus-per-worker 0 --processes-per-worker 4
apiVersion: training.mnist.dev/v1
kind: MnistTraining
metadata:
  name: gpu-pool
spec:
  recipe:
    model: fast
    epochs: 4
    globalBatchSize: 512
  minAccuracy: 0.99
  workers: 2
  gpusPerWorker: 4
  resources:
    requests: {cpu: 4, memory: 12Gi}
    limits: {memory: 12Gi}
  # NVIDIA's GPU Operator sets this label. Replace it with your pool's.
  nodeSelector:
    nvidia.com/gpu.present: "true"
  env:
    - {name: NCCL_DEBUG, value: WARN}
  checkpoint: {everySeconds: 30}
