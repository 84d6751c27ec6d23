apiVersion: training.mnist.dev/v1
kind: MnistTraining
metadata:
  name: mnist
spec:
  recipe:
    model: tiny:net
    data:
      path: /srv/project/pictures
      validationFraction: 0.2
      imageSize:
      - 8
      - 8
    epochs: 3
    globalBatchSize: 8
    optimizer:
      name: adamw
      learningRate: 0.05
      momentum: 0.0
      weightDecay: 0.0
      schedule: constant
    labelSmoothing: 0.0
    augmentation:
      randomCrop: 0.5
    keepBest: true
    precision: fp32
    seed: 1
  workers: 2
  gpusPerWorker: 0
  engine: ddp
  suspend: false
  checkpoint:
    everySeconds: 60
    everySteps: 7
    keep: 5
  recovery:
    maxRestarts: 3
    inPlace: true
    stallTimeoutSeconds: 300
    startTimeoutSeconds: 900
