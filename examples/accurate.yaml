# The longer recipe: a wider and deeper `fast`, and images that are warped anew in every epoch.
apiVersion: training.mnist.dev/v1
kind: MnistTraining
metadata:
  name: accurate
spec:
  recipe:
    model: fast
    modelArgs: {channels: [64, 96, 128]}
    epochs: 35
    globalBatchSize: 256
    optimizer: {learningRate: 0.01, weightDecay: 0.1}
    augmentation: {rotationDegrees: 10, scale: 0.1, shiftPixels: 1.5, elasticPixels: 1.5}
  minAccuracy: 0.994
  workers: 1
