apiVersion: training.mnist.dev/v1
kind: MnistTraining
metadata:
  name: shuffled
  labels:
    team: vision
spec:
  script:
    command:
    - python
    - shuffled.py
  workers: 1
  gpusPerWorker: 0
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
