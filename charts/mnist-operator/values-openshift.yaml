# For OpenShift 4.11 or newer, which gives each namespace its own user and group ids and refuses others.
# See docs/operations.md.
defaults:
  podSecurityContext:
    # "" removes the chart's id. So does null, but not once `kubectl apply` has dropped it from a
    # HelmRelease or an Application.
    runAsUser: ""
    runAsGroup: ""
    fsGroup: ""
    # As in values.yaml, which `helm upgrade --reuse-values` does not read.
    runAsNonRoot: true
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}

networkPolicy:
  metricsFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: openshift-user-workload-monitoring}
