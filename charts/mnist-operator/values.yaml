# The images are mnist-operator, mnist-trainer and mnist-supervisor, each as <registry>/<name>:<tag>.
# `make push REGISTRY=…` builds and pushes them.
image:
  registry: localhost
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # For the operator's own pod, as in [{name: my-secret}].
  pullSecrets: []

# What a run gets when its spec does not say.
defaults:
  # A whole image reference. Empty means the trainer image above.
  image: ""
  # Lends the supervisor to scripts that run in any other image. Empty means the supervisor image above.
  supervisorImage: ""
  # Empty means image.pullPolicy.
  imagePullPolicy: ""
  # As in [{name: my-secret}]. The Secret must exist in each run's namespace.
  imagePullSecrets: []
  # Shaped like spec.storage, as in {s3: {url: …}}. Empty means {claimTemplate: {size: 10Gi}}: each run
  # gets a claim of the cluster's default class. With {none: {}} a run keeps neither checkpoints nor its model.
  storage: {}
  priorityClassName: ""
  # For the pods of runs, of `kubectl mnist check` and of `kubectl mnist fetch`. Helm merges yours into
  # this one, and "" removes a field, as in values-openshift.yaml.
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    fsGroup: 65532
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  # The GPU pool. Runs without GPUs take none of this, and so stay off it. See docs/gpu-pools.md.
  gpu:
    resourceName: nvidia.com/gpu
    # A DeviceClass such as gpu.nvidia.com, to ask through Dynamic Resource Allocation instead.
    deviceClass: ""
    nodeSelector: {}
    tolerations: []
    runtimeClassName: ""

# Gives each run a NetworkPolicy that admits only its own workers, and to its metrics port the
# operator and these peers.
networkPolicy:
  enabled: true
  metricsFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

# Empty means every namespace. With a list, the operator gets a Role in each and no ClusterRole.
watchNamespaces: []

rbac:
  # Lets holders of the built-in view, edit and admin roles see and manage runs.
  aggregate: true
  # With watchNamespaces: adds a ClusterRole to read nodes, so that status can name one that is down.
  readNodes: false

# See docs/monitoring.md.
monitoring:
  # Creates a PodMonitor, a ServiceMonitor and a PrometheusRule, which need the Prometheus Operator.
  # Without them, Prometheus can find the pods by their prometheus.io/* annotations.
  enabled: false
  # For those three. kube-prometheus-stack needs {release: <the name of its release>}.
  labels: {}
  # A run may last only seconds.
  trainerInterval: 5s
  operatorInterval: 15s
  alerts: true
  # A ConfigMap for Grafana's dashboard sidecar, whatever `enabled` says above.
  dashboards:
    enabled: true
    labels: {grafana_dashboard: "1"}
    annotations: {}
    # Empty means the release's namespace.
    namespace: ""

# The rest is about the operator's own pods. One leads, and another takes over within 20 s.
replicas: 2
resources:
  requests: {cpu: 50m, memory: 128Mi}
  limits: {memory: 512Mi}
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
podAnnotations: {}
podLabels: {}
env: []
nodeSelector: {}
# A replica holds nothing, so it leaves a dead node at once and not after Kubernetes' five minutes.
tolerations:
  - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 5}
  - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 5}
affinity: {}
priorityClassName: ""
