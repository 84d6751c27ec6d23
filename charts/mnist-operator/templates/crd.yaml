# Generated from api/mnist_api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: mnisttrainings.training.mnist.dev
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
spec:
  group: training.mnist.dev
  scope: Namespaced
  names:
    kind: MnistTraining
    plural: mnisttrainings
    singular: mnisttraining
    shortNames:
    - mnist
  versions:
  - name: v1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.workers
        statusReplicasPath: .status.workers
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
      priority: 0
    - name: Ready
      type: string
      jsonPath: .status.display.ready
      priority: 0
    - name: Epoch
      type: string
      jsonPath: .status.display.epoch
      priority: 0
    - name: Step
      type: string
      jsonPath: .status.display.step
      priority: 0
    - name: Steps/s
      type: string
      jsonPath: .status.display.stepsPerSecond
      priority: 0
    - name: Loss
      type: string
      jsonPath: .status.display.loss
      priority: 0
    - name: Accuracy
      type: string
      jsonPath: .status.display.accuracy
      priority: 0
    - name: ETA
      type: string
      jsonPath: .status.display.eta
      priority: 0
    - name: Restarts
      type: integer
      jsonPath: .status.restarts
      priority: 0
    - name: Reason
      type: string
      jsonPath: .status.reason
      priority: 0
    - name: Finding
      type: string
      jsonPath: .status.display.finding
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    - name: Engine
      type: string
      jsonPath: .spec.engine
      priority: 1
    - name: Throughput
      type: string
      jsonPath: .status.display.throughput
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.message
      priority: 1
    schema:
      openAPIV3Schema:
        type: object
        description: A distributed PyTorch training run that survives failures and explains itself.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: What to train, and where.
            default: {}
            properties:
              recipe:
                properties:
                  model:
                    maxLength: 256
                    type: string
                    description: fast (the default), lenet, convnet, cnn, timm/NAME, or package.module:factory. A factory is called with the keywords num_classes, input_shape and those of modelArgs, and returns an nn.Module that gives logits.
                  pretrained:
                    x-kubernetes-preserve-unknown-fields: true
                    description: true starts from the published weights of a timm or torchvision model, with a new last layer. Or the path of a weights file, which is looked for where data.path is, and in the code.
                  modelArgs:
                    x-kubernetes-preserve-unknown-fields: true
                    type: object
                    description: 'More keywords for a model factory. fast takes channels, the width of each convolution: [32, 64].'
                  code:
                    properties:
                      configMapName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                        description: "A ConfigMap in the run's namespace: a project folder as code.tar.gz, or one key for each file."
                      path:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: "A project folder as a .tar.gz: a path within the run's storage, or an s3:// URL. On a laptop, such an archive or the folder itself, beside the manifest."
                    type: object
                    x-kubernetes-validations:
                    - message: set exactly one of configMapName and path
                      rule: has(self.configMapName) != has(self.path)
                    description: Python files, or a project folder, to put on the trainer's path.
                  requirements:
                    items:
                      maxLength: 512
                      pattern: ^[A-Za-z0-9][^\r\n]*$
                      type: string
                    maxItems: 100
                    type: array
                    description: Packages for pip to install first, beside those of the code's requirements.txt.
                  data:
                    properties:
                      name:
                        maxLength: 64
                        pattern: (?i)^(mnist|fashion-mnist)$
                        type: string
                        description: A data set that the trainer image holds. One of mnist, fashion-mnist, in any letter case.
                      path:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: "Pictures in a folder for each class or with a table of their labels, Parquet, IDX, .npz or CSV: a file, a folder, a zip or tar archive, or an s3:// URL. In a pod, a relative path lies in the run's storage. On a laptop it lies beside the manifest."
                      url:
                        maxLength: 2048
                        pattern: ^https?://\S+$
                        type: string
                        description: Such a file or archive, which each worker downloads. It needs sha256.
                      sha256:
                        maxLength: 64
                        pattern: ^[0-9a-fA-F]{64}$
                        type: string
                        description: The SHA-256 of the file at url.
                      factory:
                        maxLength: 256
                        pattern: ^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_]*$
                        type: string
                        description: package.module:function. It returns a torch Dataset of (image, label), a pair of them for training and test, or a dict with the keys train, test and validation. Each is read into memory, and a training set with random transforms again in each epoch.
                      factoryArgs:
                        x-kubernetes-preserve-unknown-fields: true
                        type: object
                        description: Keywords for the factory.
                      testFraction:
                        minimum: 0
                        exclusiveMinimum: true
                        type: number
                        description: The share of each class to hold out for the test, if the data has no test split. 0.1 by default.
                        x-kubernetes-validations:
                        - rule: self <= 0.5
                          message: should be less than or equal to 0.5
                      validationFraction:
                        minimum: 0
                        exclusiveMinimum: true
                        type: number
                        description: The share of the training images to hold out for choosing between runs. It gives result.validationAccuracy. The same images are held out whatever the seed.
                        x-kubernetes-validations:
                        - rule: self <= 0.5
                          message: should be less than or equal to 0.5
                      sizeLimit:
                        maxLength: 12
                        pattern: ^[1-9][0-9]*[KMG]i$
                        type: string
                        description: The most that is held in memory or unpacked, 2Gi by default. More is refused before it is read. If it is not set, more pictures than that are streamed.
                      format:
                        maxLength: 64
                        pattern: (?i)^(idx|npz|csv|images|parquet)$
                        type: string
                        description: What to read in a folder that holds several formats. With images, its folders are the classes, whatever tables lie beside them. One of idx, npz, csv, images, parquet, in any letter case.
                      labelColumn:
                        maxLength: 256
                        minLength: 1
                        type: string
                        description: 'The column of a table or of Parquet with the labels: its heading, or first or last. Needed only if it cannot be told.'
                      imageSize:
                        items:
                          maximum: 16384
                          minimum: 1
                          type: integer
                        maxItems: 2
                        minItems: 2
                        type: array
                        description: Height and width. Pictures are scaled to it, and rows of pixels that make no square are folded.
                      channels:
                        maxLength: 64
                        pattern: (?i)^(first|last)$
                        type: string
                        description: Whether an image is stored plane by plane (first) or pixel by pixel (last). Needed only if its shape does not tell. One of first, last, in any letter case.
                      pixelMax:
                        minimum: 0
                        exclusiveMinimum: true
                        type: number
                        description: The value of white. By default 255, or 1 if no value is larger, and 65535 in 16-bit pictures.
                      classNames:
                        items:
                          maxLength: 128
                          minLength: 1
                          type: string
                        maxItems: 1000
                        minItems: 2
                        type: array
                        description: Names for the labels 0, 1, 2 and so on.
                      encoding:
                        maxLength: 32
                        pattern: ^[A-Za-z0-9][A-Za-z0-9_ -]*$
                        type: string
                        description: Of tables, of labels that are stored as bytes, and of the names in an archive, such as cp1252 or gbk. UTF-8 by default. A byte-order mark overrides it.
                      skipUnreadable:
                        type: boolean
                        description: Goes on without the pictures that cannot be read, and names them in the log.
                    type: object
                    x-kubernetes-validations:
                    - message: set only one of name, path, url and factory
                      rule: '[has(self.name), has(self.path), has(self.url), has(self.factory)].filter(given, given).size() <= 1'
                    - message: 'url and sha256 go together: set both (sha256sum FILE prints the checksum), or neither'
                      rule: has(self.url) == has(self.sha256)
                    - message: 'factoryArgs needs a factory: set one, or remove factoryArgs'
                      rule: has(self.factory) || !has(self.factoryArgs)
                    - message: 'a named data set takes only validationFraction: remove the other fields, or set path, url or factory'
                      rule: has(self.path) || has(self.url) || has(self.factory) || !(has(self.testFraction) || has(self.sizeLimit) || has(self.format) || has(self.labelColumn) || has(self.imageSize) || has(self.channels) || has(self.pixelMax) || has(self.classNames) || has(self.encoding) || has(self.skipUnreadable))
                    description: The images to learn from. MNIST by default.
                  epochs:
                    maximum: 100000
                    minimum: 1
                    type: integer
                    description: Passes over the training images.
                  maxSteps:
                    maximum: 1000000000
                    minimum: 1
                    type: integer
                    description: Ends the run after this many steps if the epochs have not ended it. The schedule fits the shorter.
                  globalBatchSize:
                    maximum: 1000000
                    minimum: 1
                    type: integer
                    description: Images in one optimizer step, over all processes.
                  optimizer:
                    properties:
                      name:
                        maxLength: 64
                        pattern: (?i)^(sgd|adam|adamw)$
                        type: string
                        description: The algorithm. One of sgd, adam, adamw, in any letter case.
                      learningRate:
                        minimum: 0
                        exclusiveMinimum: true
                        type: number
                        description: The learning rate; under a schedule, its peak.
                      momentum:
                        maximum: 1
                        exclusiveMaximum: true
                        minimum: 0
                        type: number
                        description: SGD's momentum.
                      weightDecay:
                        minimum: 0
                        type: number
                        description: 'Weight decay: decoupled under adamw, an L2 penalty otherwise.'
                      schedule:
                        maxLength: 64
                        pattern: (?i)^(constant|cosine|onecycle)$
                        type: string
                        description: How the learning rate changes over the run. One of constant, cosine, onecycle, in any letter case.
                      backboneLearningRate:
                        minimum: 0
                        type: number
                        description: The rate of all layers but the last, which follows the same schedule. 0 freezes them.
                      warmupSteps:
                        maximum: 1000000000
                        minimum: 0
                        type: integer
                        description: The rate climbs to its peak over this many steps.
                    type: object
                    description: The optimizer and its schedule.
                  labelSmoothing:
                    maximum: 1
                    exclusiveMaximum: true
                    minimum: 0
                    type: number
                    description: Label smoothing of the training loss.
                  augmentation:
                    properties:
                      rotationDegrees:
                        maximum: 180
                        minimum: 0
                        type: number
                        description: The largest rotation, either way.
                      scale:
                        minimum: 0
                        type: number
                        description: 'The largest change of width, and apart from it of height: 0.1 is 90 to 110%.'
                        x-kubernetes-validations:
                        - rule: self <= 0.5
                          message: should be less than or equal to 0.5
                      shiftPixels:
                        maximum: 1024
                        minimum: 0
                        type: number
                        description: The largest shift along each axis.
                      elasticPixels:
                        maximum: 1024
                        minimum: 0
                        type: number
                        description: The largest shift of each point of a 4 by 4 grid, which bends the image smoothly.
                      horizontalFlip:
                        type: boolean
                        description: Mirrors half of the images.
                      randomCrop:
                        minimum: 0
                        exclusiveMinimum: true
                        maximum: 1
                        type: number
                        description: Trains on a random part of each image, of at least this share of its area. 1 is off.
                    type: object
                    description: Changes each training image at random, anew in each epoch. Off unless the model is pretrained.
                  classWeights:
                    maxLength: 64
                    pattern: (?i)^(balanced)$
                    type: string
                    description: Makes every class count alike in the training loss, however few images it has. One of balanced, in any letter case.
                  keepBest:
                    type: boolean
                    description: The result is the epoch with the best validation accuracy, and not the last. Without a validation split, a tenth of the training images is held out as one.
                  earlyStopping:
                    properties:
                      patience:
                        default: 3
                        description: The run ends after this many epochs in a row without a better validation score.
                        maximum: 100000
                        minimum: 1
                        type: integer
                    type: object
                    description: Ends the run when the validation score has stopped improving. It implies keepBest.
                  precision:
                    maxLength: 64
                    pattern: (?i)^(auto|fp32|bf16|fp16)$
                    type: string
                    description: The arithmetic of the forward pass. auto is bf16 where the hardware has it, else fp32. One of auto, fp32, bf16, fp16, in any letter case.
                  compile:
                    type: boolean
                    description: Trains through torch.compile. That takes from seconds to minutes before the first step.
                  seed:
                    maximum: 4294967295
                    minimum: 0
                    type: integer
                    description: Decides the first weights, the order of the images, their augmentation and dropout.
                  deepspeedConfig:
                    x-kubernetes-preserve-unknown-fields: true
                    type: object
                    description: DeepSpeed's JSON. Its batch size, optimizer and schedule hold under both engines. A value that disagrees with an explicit field is an error.
                  initFrom:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: "Start from the weights of a finished run, with a fresh schedule: that run's status.storage.folder within this run's storage, or an s3:// URL. On a laptop, its output folder."
                type: object
                x-kubernetes-validations:
                - message: 'earlyStopping keeps the best epoch: remove it, or keepBest'
                  rule: '!has(self.earlyStopping) || !has(self.keepBest) || self.keepBest'
                - message: 'unknown model: set model to fast, lenet, convnet, cnn, timm/NAME or package.module:factory'
                  rule: "!has(self.model) || self.model.matches('^((?i:fast|lenet|convnet|cnn)|timm/[A-Za-z0-9_.-]+|[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_]*)$')"
                - message: "the recipe of a run cannot change: apply it under a new metadata.name (recipe.initFrom starts from this run's weights), or delete this run first"
                  rule: self == oldSelf
                default: {}
                description: What is learned. It cannot change. Absent fields take the model's defaults.
              script:
                properties:
                  command:
                    description: "What each rank runs, without a shell: [python, train.py, --lr, \"0.1\"]. It gets torchrun's variables. A launcher in it, such as torchrun, starts only this rank's process."
                    items:
                      maxLength: 16384
                      type: string
                    maxItems: 256
                    minItems: 1
                    type: array
                  code:
                    properties:
                      configMapName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                        description: "A ConfigMap in the run's namespace: a project folder as code.tar.gz, or one key for each file."
                      path:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: "A project folder as a .tar.gz: a path within the run's storage, or an s3:// URL. On a laptop, such an archive or the folder itself, beside the manifest."
                    type: object
                    x-kubernetes-validations:
                    - message: set exactly one of configMapName and path
                      rule: has(self.configMapName) != has(self.path)
                    description: The project, which is unpacked into the working directory. If absent, what the image holds.
                  requirements:
                    items:
                      maxLength: 512
                      pattern: ^[A-Za-z0-9][^\r\n]*$
                      type: string
                    maxItems: 100
                    type: array
                    description: Packages for pip to install first, beside those of the code's requirements.txt.
                  frameworks:
                    default: true
                    description: Whether scripts of Hugging Face's Trainer and of Lightning get progress and resumes unchanged.
                    type: boolean
                required:
                - command
                type: object
                x-kubernetes-validations:
                - message: 'command begins with an empty word: begin it with a program, such as python'
                  rule: size(self.command) == 0 || self.command[0] != ''
                description: Your own training script, in place of a recipe. It cannot change.
              minAccuracy:
                maximum: 1
                minimum: 0
                type: number
                description: A run that ends below this test accuracy (0 to 1) is Failed. For a script, the last accuracy that it logged.
              workers:
                default: 1
                description: The number of pods. `kubectl scale` sets it too.
                maximum: 1024
                minimum: 1
                type: integer
              minWorkers:
                maximum: 1024
                minimum: 1
                type: integer
                description: Train on as few as this while there is no room for all, and grow back when there is. A queue decides the size when it admits the run. If absent, the run waits for all.
              gpusPerWorker:
                default: 0
                description: GPUs for each pod, with one process on each. 0 trains on the CPU.
                maximum: 64
                minimum: 0
                type: integer
              gpuResourceName:
                maxLength: 317
                minLength: 1
                type: string
                description: The extended resource that stands for a GPU. If absent, the chart's default, else nvidia.com/gpu.
              gpuDeviceClass:
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
                description: Ask for the GPUs through Dynamic Resource Allocation, from this DeviceClass, such as gpu.nvidia.com. If this and gpuResourceName are absent, the chart's default.
              processesPerWorker:
                maximum: 256
                minimum: 1
                type: integer
                description: Training processes in each pod of a CPU run. 1 if absent.
              engine:
                default: ddp
                description: Plain data parallelism, or DeepSpeed. One of ddp, deepspeed, in any letter case.
                maxLength: 64
                pattern: (?i)^(ddp|deepspeed)$
                type: string
              zeroStage:
                maximum: 3
                minimum: 0
                type: integer
                description: DeepSpeed's ZeRO stage. If absent, that of recipe.deepspeedConfig, else 0.
              suspend:
                default: false
                description: Save a checkpoint and free the nodes. The run goes on when this is false again.
                type: boolean
              image:
                maxLength: 1024
                minLength: 1
                type: string
                description: The trainer image. If absent, the chart's default at the time that the run was created.
              resources:
                properties:
                  requests:
                    additionalProperties:
                      x-kubernetes-preserve-unknown-fields: true
                    description: What each worker is guaranteed, as in a container.
                    type: object
                  limits:
                    additionalProperties:
                      x-kubernetes-preserve-unknown-fields: true
                    description: What each worker may use, as in a container. GPUs come from gpusPerWorker.
                    type: object
                type: object
                description: CPU and memory of each worker. Threads follow the CPU limit, else the request.
              nodeSelector:
                additionalProperties:
                  type: string
                type: object
                description: Labels of the nodes to run on. If absent, a GPU run takes the chart's default.
              tolerations:
                items:
                  properties:
                    key:
                      type: string
                      description: The taint's key. Empty matches every taint.
                    operator:
                      enum:
                      - Equal
                      - Exists
                      type: string
                      description: How the value is compared.
                    value:
                      type: string
                      description: The taint's value.
                    effect:
                      enum:
                      - ''
                      - NoSchedule
                      - PreferNoSchedule
                      - NoExecute
                      type: string
                      description: The taint's effect. Empty matches all.
                    tolerationSeconds:
                      type: integer
                      description: How long a NoExecute taint is borne.
                  type: object
                type: array
                description: Taints to bear. If absent, a GPU run takes the chart's default. It always bears the taint named like its gpuResourceName.
              env:
                description: More variables for the trainer, such as NCCL_DEBUG. The rendezvous variables cannot be replaced.
                items:
                  properties:
                    name:
                      description: The variable's name.
                      minLength: 1
                      type: string
                    value:
                      type: string
                      description: Its value.
                    valueFrom:
                      x-kubernetes-preserve-unknown-fields: true
                      type: object
                      description: Its source, as in a container.
                  required:
                  - name
                  type: object
                type: array
              podTemplate:
                x-kubernetes-preserve-unknown-fields: true
                description: A pod template that is merged over the operator's, lists by name. Our container is named trainer.
                type: object
              storage:
                properties:
                  claimName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                    description: 'An existing PersistentVolumeClaim. Many runs can share it: each has its own folder.'
                  claimTemplate:
                    properties:
                      size:
                        default: 1Gi
                        description: The size to request. It grows if the checkpoints need more, where its class allows.
                        maxLength: 32
                        pattern: ^[0-9]+(\.[0-9]+)?([KMGTP]i|[kMGTP])?$
                        type: string
                      storageClassName:
                        maxLength: 253
                        type: string
                        description: The storage class. The cluster's default if absent.
                      accessModes:
                        description: If empty, ReadWriteOnce, and served to workers on any nodes. If stated, the workers mount the claim, so ReadWriteOnce keeps them on one node.
                        items:
                          maxLength: 64
                          pattern: (?i)^(ReadWriteOnce|ReadWriteMany|ReadWriteOncePod)$
                          type: string
                        maxItems: 3
                        type: array
                      whenDeleted:
                        default: Retain
                        description: What becomes of the claim when the run is deleted. One of Retain, Delete, in any letter case.
                        maxLength: 64
                        pattern: (?i)^(Retain|Delete)$
                        type: string
                    type: object
                    description: A claim that the operator creates for this run.
                  s3:
                    properties:
                      url:
                        description: s3://bucket/prefix. The bucket must exist.
                        maxLength: 512
                        pattern: ^s3://[^/\s]+(/.*)?$
                        type: string
                      endpoint:
                        maxLength: 512
                        pattern: ^https?://\S+$
                        type: string
                        description: The server's URL, for anything but AWS.
                      region:
                        maxLength: 64
                        type: string
                        description: The bucket's region.
                      secretName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                        description: A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Without it the keys come from the pod's service account (podTemplate.spec.serviceAccountName).
                    required:
                    - url
                    type: object
                    description: S3-compatible storage.
                  none:
                    properties: {}
                    type: object
                    description: 'Keep nothing: a restart begins at step 0, and the model ends with its pod.'
                type: object
                x-kubernetes-validations:
                - message: set exactly one of claimName, claimTemplate, s3 and none
                  rule: '[has(self.claimName), has(self.claimTemplate), has(self.s3), has(self.none)].exists_one(given, given)'
                description: Where checkpoints, the model and the result are kept. It cannot change. If absent, the chart's default at the time that the run was created.
              resumeFrom:
                maxLength: 1024
                minLength: 1
                type: string
                description: "Continue a failed or deleted run of the same recipe: that run's status.storage.folder within this run's storage, or an s3:// URL. On a laptop, its output folder. It is only read."
              checkpoint:
                properties:
                  everySeconds:
                    default: 60
                    description: Save this often. 0 turns saving by time off.
                    maximum: 315360000
                    minimum: 0
                    type: integer
                  everySteps:
                    default: 0
                    description: Save every so many steps. 0 turns saving by steps off.
                    maximum: 1000000000
                    minimum: 0
                    type: integer
                  keep:
                    default: 2
                    description: How many of the newest checkpoints to keep.
                    maximum: 1000
                    minimum: 1
                    type: integer
                type: object
                default: {}
                description: When to save. A run also saves whenever it is asked to stop.
              recovery:
                properties:
                  maxRestarts:
                    default: 3
                    description: How many crashes and hangs to recover from. Evictions, lost nodes and edits are not counted.
                    maximum: 10000
                    minimum: 0
                    type: integer
                  inPlace:
                    default: true
                    description: After a crash or a hang, restart the ranks inside their pods where that can help.
                    type: boolean
                  stallTimeoutSeconds:
                    maximum: 315360000
                    minimum: 5
                    type: integer
                    description: Restart all workers when no step ends, and no other work moves on, for this long. If absent, 300, and a hang that is certain is ended within 30 s.
                  startTimeoutSeconds:
                    default: 900
                    description: How long workers may take to be placed on nodes, to run each init container, and to meet once all are running. Pulling the image does not count.
                    maximum: 315360000
                    minimum: 5
                    type: integer
                type: object
                default: {}
                description: When to restart, and when to give up.
              tracking:
                properties:
                  mlflow:
                    properties:
                      uri:
                        description: The tracking server, such as http://mlflow.tracking:5000. A login goes into the Secret, not here.
                        maxLength: 512
                        pattern: ^https?://[^/@?#\s]+(/[^?#\s]*)?$
                        type: string
                      experiment:
                        default: Default
                        description: The experiment's name. It is created if the server has none of that name.
                        maxLength: 256
                        minLength: 1
                        type: string
                      secretName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                        description: A Secret with MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or with MLFLOW_TRACKING_TOKEN. On a laptop, those variables are read from the environment.
                    required:
                    - uri
                    type: object
                    description: Sends the parameters, the history and the result to MLflow, as one run over all restarts.
                required:
                - mlflow
                type: object
                description: An experiment tracker to keep informed. One that is slow or away does not hold up the training.
              activeDeadlineSeconds:
                maximum: 315360000
                minimum: 1
                type: integer
                description: Fail after running this long, summed over attempts. Time suspended or waiting for nodes is free.
              podRetentionSeconds:
                maximum: 315360000
                minimum: 0
                type: integer
                description: Delete the pods this long after the end. The resource and its result stay. Kept if absent.
            type: object
            x-kubernetes-validations:
            - message: 'zeroStage needs DeepSpeed: set engine to deepspeed, or remove zeroStage'
              rule: "!has(self.zeroStage) || self.engine.lowerAscii() == 'deepspeed'"
            - message: 'a GPU run has one process for each GPU: remove processesPerWorker'
              rule: '!has(self.processesPerWorker) || self.gpusPerWorker == 0 || self.processesPerWorker == self.gpusPerWorker'
            - message: 'recipe.globalBatchSize is smaller than the number of processes: raise it, or use fewer workers or processes'
              rule: '!has(self.recipe) || !has(self.recipe.globalBatchSize) || self.recipe.globalBatchSize >= self.workers * (self.gpusPerWorker > 0 ? self.gpusPerWorker : has(self.processesPerWorker) ? self.processesPerWorker : 1)'
            - message: 'a run trains a recipe or a script, not both: remove one'
              rule: '!has(self.script) || !has(self.recipe) || !(has(self.recipe.model) || has(self.recipe.modelArgs) || has(self.recipe.code) || has(self.recipe.requirements) || has(self.recipe.data) || has(self.recipe.epochs) || has(self.recipe.maxSteps) || has(self.recipe.globalBatchSize) || has(self.recipe.optimizer) || has(self.recipe.labelSmoothing) || has(self.recipe.augmentation) || has(self.recipe.classWeights) || has(self.recipe.keepBest) || has(self.recipe.earlyStopping) || has(self.recipe.precision) || has(self.recipe.compile) || has(self.recipe.seed) || has(self.recipe.deepspeedConfig) || has(self.recipe.initFrom))'
            - message: 'engine is for a recipe, and a script sets up DeepSpeed itself: remove engine'
              rule: "!has(self.script) || self.engine.lowerAscii() == 'ddp'"
            - message: 'minWorkers is larger than workers: lower it, or remove it'
              rule: '!has(self.minWorkers) || self.minWorkers <= self.workers'
            - message: 'GPUs come from gpuDeviceClass or from gpuResourceName, not both: remove one'
              rule: '!has(self.gpuDeviceClass) || !has(self.gpuResourceName)'
            - message: 'script cannot change: apply the run under a new metadata.name, or delete this run first'
              rule: 'has(self.script) ? has(oldSelf.script) && self.script == oldSelf.script : !has(oldSelf.script)'
            - message: 'storage cannot change: apply the run under a new metadata.name, or delete this run first'
              rule: 'has(self.storage) ? has(oldSelf.storage) && self.storage == oldSelf.storage : !has(oldSelf.storage)'
            - message: 'resumeFrom cannot change: apply the run under a new metadata.name, or delete this run first'
              rule: 'has(self.resumeFrom) ? has(oldSelf.resumeFrom) && self.resumeFrom == oldSelf.resumeFrom : !has(oldSelf.resumeFrom)'
          status:
            description: How far the run is, or why it is not moving.
            default:
              observedGeneration: -1
            properties:
              phase:
                enum:
                - Pending
                - Starting
                - Running
                - Restarting
                - Suspended
                - Succeeded
                - Failed
                type: string
                description: Where the run is in its life. Succeeded and Failed are final.
              reason:
                type: string
                description: What the run is doing, or why it is not moving, in one word.
              message:
                type: string
                description: The same in one line, with what to do.
              conditions:
                description: The phase as conditions, for `kubectl wait` and Flux, and the health of checkpoints and tracking.
                items:
                  properties:
                    type:
                      description: Running, Suspended, Succeeded, Failed, Reconciling, Stalled, CheckpointHealthy or TrackingHealthy.
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: Why, in one word.
                      type: string
                    message:
                      description: Why, in one line.
                      type: string
                    lastTransitionTime:
                      description: When its status last changed.
                      format: date-time
                      type: string
                    observedGeneration:
                      description: The generation that it speaks of.
                      type: integer
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  - observedGeneration
                  type: object
                type: array
              observedGeneration:
                type: integer
                description: The generation of the spec that this status speaks of.
              workers:
                description: Pods of the current attempt that have not ended.
                type: integer
              readyWorkers:
                description: Those that have met all the others.
                type: integer
              size:
                type: integer
                description: The workers that the run goes on with, while minWorkers lets it do with fewer than spec.workers.
              selector:
                type: string
                description: The label selector of the run's pods.
              attempt:
                description: From 0, and one more for every new Job.
                type: integer
              jobName:
                type: string
                description: The current attempt's Job, once it exists.
              nextAttemptTime:
                format: date-time
                type: string
                description: The next attempt does not start before this.
              restarts:
                description: Restarts that count towards recovery.maxRestarts.
                type: integer
              restartsByCause:
                additionalProperties:
                  type: integer
                description: All restarts by reason, with those that do not count towards maxRestarts.
                type: object
              restartsInPlace:
                description: Those of `restarts` that kept their pods.
                type: integer
              unchargedRestartsInPlace:
                description: The other restarts that kept their pods, after numbers that were not finite.
                type: integer
              countedRounds:
                properties:
                  attempt:
                    description: The attempt that they were in.
                    type: integer
                  byCause:
                    additionalProperties:
                      type: integer
                    description: Their number, by reason.
                    type: object
                required:
                - attempt
                - byCause
                type: object
                description: The restarts in place of the last attempt that had any, so that none is counted twice.
              restartsInARow:
                description: New attempts after a failure, with no checkpoint and less than 10 minutes between them.
                type: integer
              lastFailure:
                properties:
                  reason:
                    description: The cause, in one word.
                    type: string
                  message:
                    description: The cause and the fix.
                    type: string
                  attempt:
                    description: The attempt that it broke.
                    type: integer
                  worker:
                    type: integer
                    description: The worker that failed first, if known.
                  node:
                    type: string
                    description: That worker's node, if it had one.
                  step:
                    type: integer
                    description: The step that it had reached, if known.
                  time:
                    description: When the operator counted it.
                    format: date-time
                    type: string
                required:
                - reason
                - message
                - attempt
                - time
                type: object
                description: What last stopped the training against the user's will.
              goodput:
                type: number
                description: Time in work that was kept, over the time since the first step (0 to 1). Suspension is left out.
              timeSpent:
                properties:
                  keptSeconds:
                    description: Time in steps that were not done again, and in the work between them, such as evaluation.
                    minimum: 0
                    type: number
                  lostSeconds:
                    additionalProperties:
                      type: number
                    description: The rest, by the reason of each restart. Saving is the time that training waits for saves.
                    maxProperties: 64
                    type: object
                  steps:
                    description: The steps in keptSeconds.
                    type: integer
                  step:
                    description: The step at `until`.
                    type: integer
                  until:
                    description: The time up to which all is counted.
                    format: date-time
                    type: string
                  cause:
                    maxLength: 64
                    type: string
                    description: What the run has been waiting for since, if it is not training.
                required:
                - step
                - until
                type: object
                description: The figures behind goodput.
              nodeFaults:
                description: The last 64 kinds of failure that may be a node's doing.
                items:
                  properties:
                    node:
                      description: The node of the worker that failed first.
                      type: string
                    fault:
                      description: The reason, with the exception and its place, the signal or the exit code. Or the straggler's rank.
                      type: string
                    count:
                      description: How often. A straggler counts twice.
                      type: integer
                  required:
                  - node
                  - fault
                  - count
                  type: object
                type: array
              avoidedNodes:
                description: Those blamed twice, or left for a straggler. Workers go there only if no other has room.
                items:
                  type: string
                type: array
              progress:
                properties:
                  epoch:
                    description: The current epoch, from 1.
                    type: integer
                  totalEpochs:
                    description: Epochs in the whole run.
                    type: integer
                  step:
                    description: Optimizer steps done.
                    type: integer
                  totalSteps:
                    description: Optimizer steps in the whole run. 0 if a script does not say.
                    type: integer
                  loss:
                    type: number
                    description: The recent mean training loss.
                  accuracy:
                    type: number
                    description: Test accuracy (0 to 1) at the last evaluation.
                  samplesPerSecond:
                    type: number
                    description: Recent throughput, over all processes.
                  etaSeconds:
                    type: number
                    description: The estimated time left.
                  stepsPerSecond:
                    type: number
                    description: The recent rate of a script's steps.
                  metrics:
                    additionalProperties:
                      type: number
                    type: object
                    description: The last value of each number that a script logged, other than loss and accuracy. At most 32.
                type: object
                description: How far the training is.
              checkpoint:
                properties:
                  step:
                    type: integer
                    description: The step of the newest complete checkpoint.
                  time:
                    format: date-time
                    type: string
                    description: When it was saved.
                  error:
                    type: string
                    description: Why the last save failed. Absent once one succeeds.
                  neededBytes:
                    type: integer
                    description: What the claim must hold for the checkpoints that are to come. Absent while it is large enough.
                type: object
                description: The newest checkpoint.
              resume:
                properties:
                  verdict:
                    description: Exact. Rounding, after a change of size or with kernels that are not deterministic. Differs. Or Unchecked, if no step was taken twice.
                    enum:
                    - Exact
                    - Unchecked
                    - Rounding
                    - Differs
                    type: string
                  step:
                    description: The step that the run went on from.
                    type: integer
                  message:
                    description: For Differs, what differed first. Else why the verdict is not Exact.
                    type: string
                required:
                - verdict
                - step
                type: object
                description: The worst verdict on the run's resumes. Absent until it has resumed.
              findings:
                description: What costs the run time or puts it at risk, the most costly first. At most 8.
                items:
                  properties:
                    kind:
                      description: Straggler, SlowInput, CpuThrottled, SlowSaving, LowSharedMemory, MemoryGrowth, Restarts, NonFinite or ResumeDiffers.
                      maxLength: 64
                      type: string
                    rank:
                      type: integer
                      description: The rank that is the cause, if one is.
                    node:
                      type: string
                      description: That rank's node.
                    share:
                      description: Of the run's time, that mending it would win (0 to 1). 0 for what is only a risk.
                      maximum: 1
                      minimum: 0
                      type: number
                    message:
                      description: The cause, in one line.
                      type: string
                    remedy:
                      description: What to do about it.
                      type: string
                    since:
                      format: date-time
                      type: string
                      description: From when it has held without a break.
                  required:
                  - kind
                  - message
                  type: object
                type: array
              announcedFindings:
                description: The findings that have had their Event, so that none has two. At most 32.
                items:
                  type: string
                type: array
              rankTimes:
                description: 'Where the time of up to 8 ranks goes: those that findings name, and those that wait least and most.'
                items:
                  description: From the first step of the run's last start.
                  properties:
                    rank:
                      description: Its number.
                      type: integer
                    node:
                      type: string
                      description: Its node.
                    steps:
                      description: The steps in these times.
                      type: integer
                    dataSeconds:
                      description: Waiting for a batch.
                      minimum: 0
                      type: number
                    computeSeconds:
                      description: All else that a usual step does.
                      minimum: 0
                      type: number
                    peersSeconds:
                      description: In collectives, which is mostly waiting for other ranks.
                      minimum: 0
                      type: number
                    evaluatingSeconds:
                      description: In evaluations.
                      minimum: 0
                      type: number
                    savingSeconds:
                      description: Waiting for checkpoints and snapshots.
                      minimum: 0
                      type: number
                    otherSeconds:
                      description: In long pauses, as for compiling, a download or a sleep.
                      minimum: 0
                      type: number
                  required:
                  - rank
                  - steps
                  - dataSeconds
                  - computeSeconds
                  - peersSeconds
                  - evaluatingSeconds
                  - savingSeconds
                  - otherSeconds
                  type: object
                type: array
              nonFinite:
                properties:
                  step:
                    description: The first step with numbers that were not finite, the last time that there were any.
                    type: integer
                  rank:
                    type: integer
                    description: The rank that had them before the others, if one did.
                  node:
                    type: string
                    description: That rank's node.
                  count:
                    description: How often the run has gone back for such numbers.
                    type: integer
                  passed:
                    description: Whether it has since got past that step without them.
                    type: boolean
                  repeated:
                    description: False if the steps were not the same when they were taken again. No rank is blamed then.
                    type: boolean
                  seed:
                    description: Stands for the seed of the start that had them.
                    type: integer
                required:
                - step
                type: object
                description: The last time that the run went back because of numbers that were not finite.
              tracking:
                properties:
                  runId:
                    type: string
                    description: MLflow's name for the run.
                  url:
                    type: string
                    description: Its page.
                  error:
                    type: string
                    description: Why MLflow lacks the newest rows. Absent once they are sent.
                type: object
                description: The run in its tracker, if the spec names one.
              result:
                properties:
                  formatVersion:
                    description: 'The version of this format: 1 for a recipe, 2 for a script, which has only the figures it gave.'
                    type: integer
                  model:
                    type: string
                    description: The model's name or factory.
                  engine:
                    type: string
                    description: The engine that ran the last step.
                  zeroStage:
                    type: integer
                    description: Its ZeRO stage, under DeepSpeed.
                  precision:
                    type: string
                    description: 'The precision that was used: fp32, bf16 or fp16.'
                  device:
                    description: cpu, or cuda.
                    type: string
                  deviceName:
                    type: string
                    description: The GPU's model.
                  worldSize:
                    description: Processes at the last step.
                    type: integer
                  epochs:
                    type: integer
                    description: Epochs begun.
                  steps:
                    description: Optimizer steps.
                    type: integer
                  samplesSeen:
                    type: integer
                    description: Training images in those steps.
                  resumedFromStep:
                    description: The step at which the last start began. 0 if it began afresh.
                    type: integer
                  resume:
                    properties:
                      verdict:
                        description: Exact. Rounding, after a change of size or with kernels that are not deterministic. Differs. Or Unchecked, if no step was taken twice.
                        enum:
                        - Exact
                        - Unchecked
                        - Rounding
                        - Differs
                        type: string
                      step:
                        description: The step that the run went on from.
                        type: integer
                      message:
                        description: For Differs, what differed first. Else why the verdict is not Exact.
                        type: string
                    required:
                    - verdict
                    - step
                    type: object
                    description: The worst verdict on the run's resumes. Absent if it never resumed.
                  trainLoss:
                    type: number
                    description: The mean training loss of the last epoch. For a script, the last loss that it logged.
                  testLoss:
                    type: number
                    description: The mean cross-entropy over the test images.
                  accuracy:
                    type: number
                    description: The share of test images that were classified right (0 to 1), each counted once. For a script, the last accuracy that it logged.
                  validationLoss:
                    type: number
                    description: The mean cross-entropy over the validation images, if the run has any.
                  validationAccuracy:
                    type: number
                    description: The accuracy on them. Choose between runs by this, so that the test accuracy stays unbiased.
                  macroF1:
                    type: number
                    description: The mean F1 score of the classes on the test images, in which a rare class counts like any other.
                  validationMacroF1:
                    type: number
                    description: The same on the validation images.
                  bestEpoch:
                    type: integer
                    description: Under keepBest, the epoch that the weights and the scores are of.
                  trainSeconds:
                    description: Time in training steps, summed over starts.
                    type: number
                  samplesPerSecond:
                    type: number
                    description: samplesSeen over trainSeconds.
                  weightsSha256:
                    type: string
                    description: A digest of the final weights and buffers.
                  metrics:
                    additionalProperties:
                      type: number
                    type: object
                    description: The last value of each other number that a script logged.
                  goodput:
                    type: number
                    description: Time in work that was kept, over the time since the first step (0 to 1). Suspension is left out.
                  lostSeconds:
                    additionalProperties:
                      type: number
                    type: object
                    description: The rest of that time, by cause.
                  restarts:
                    type: integer
                    description: Restarts that counted towards recovery.maxRestarts.
                  findings:
                    items:
                      properties:
                        kind:
                          description: Straggler, SlowInput, CpuThrottled, SlowSaving, LowSharedMemory, MemoryGrowth, Restarts, NonFinite or ResumeDiffers.
                          maxLength: 64
                          type: string
                        rank:
                          type: integer
                          description: The rank that is the cause, if one is.
                        node:
                          type: string
                          description: That rank's node.
                        share:
                          description: Of the run's time, that mending it would win (0 to 1). 0 for what is only a risk.
                          maximum: 1
                          minimum: 0
                          type: number
                        message:
                          description: The cause, in one line.
                          type: string
                        remedy:
                          description: What to do about it.
                          type: string
                        since:
                          format: date-time
                          type: string
                          description: From when it has held without a break.
                      required:
                      - kind
                      - message
                      type: object
                    type: array
                    description: What cost the run time or put it at risk, the most costly first. Absent if nothing did.
                required:
                - device
                - worldSize
                - steps
                - resumedFromStep
                - trainSeconds
                type: object
                description: The final figures, as in result.json.
              display:
                properties:
                  ready:
                    type: string
                    description: Ready workers of all.
                  epoch:
                    type: string
                    description: The epoch of all.
                  step:
                    type: string
                    description: The step, of all if their number is known.
                  stepsPerSecond:
                    type: string
                    description: The rate of the steps.
                  loss:
                    type: string
                    description: The training loss.
                  accuracy:
                    type: string
                    description: The test accuracy.
                  eta:
                    type: string
                    description: The time left.
                  throughput:
                    type: string
                    description: Images a second.
                  finding:
                    type: string
                    description: The first finding, with its node.
                type: object
                description: Figures rounded for `kubectl get`. Programs should read progress and result.
              storage:
                properties:
                  folder:
                    description: The run's folder within its storage, as resumeFrom and initFrom take it.
                    type: string
                  claimName:
                    type: string
                    description: The claim that holds the folder.
                  url:
                    type: string
                    description: The folder's s3:// URL.
                  size:
                    type: string
                    description: What the claim has asked for, when the operator last looked.
                  served:
                    type: boolean
                    description: Whether the workers reach the claim through a pod that serves it, and so may be on any nodes.
                required:
                - folder
                type: object
                description: Where the run's files are. Absent if it keeps nothing.
              defaults:
                x-kubernetes-preserve-unknown-fields: true
                type: object
                description: The chart's defaults when the run was created. It keeps them through upgrades.
              startTime:
                format: date-time
                type: string
                description: When the first Job was created.
              firstStepTime:
                format: date-time
                type: string
                description: When the first step ended.
              completionTime:
                format: date-time
                type: string
                description: When the run succeeded or failed.
              activeSeconds:
                description: Running time of the attempts that have ended.
                type: integer
              activeSince:
                format: date-time
                type: string
                description: When all workers of the current attempt were running.
            type: object
