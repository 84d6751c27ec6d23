apiVersion: training.mnist.dev/v1
kind: MnistTraining
metadata:
  name: released
spec:
  recipe:
    model: fast
    modelArgs:
      channels:
      - 4
      - 4
    epochs: 1
    maxSteps: 20
    globalBatchSize: 50
    optimizer:
      name: adamw
      learningRate: 0.01
      momentum: 0.0
      weightDecay: 0.05
      schedule: onecycle
    labelSmoothing: 0.1
    precision: fp32
    seed: 1
  workers: 1
  gpusPerWorker: 0
  engine: ddp
  suspend: false
  checkpoint:
    everySeconds: 60
    everySteps: 12
    keep: 2
  recovery:
    maxRestarts: 3
    stallTimeoutSeconds: 300
    startTimeoutSeconds: 900
