{{/* All that the operator may do. It cannot read Secrets, ConfigMaps or logs, or exec. */}}
{{- define "mnist-operator.rules" -}}
- apiGroups: [training.mnist.dev]
  resources: [mnisttrainings]
  verbs: [get, list, watch]
- apiGroups: [training.mnist.dev]
  resources: [mnisttrainings/status]
  verbs: [update]
# Needed to set blockOwnerDeletion on what a run owns.
- apiGroups: [training.mnist.dev]
  resources: [mnisttrainings/finalizers]
  verbs: [update]
- apiGroups: [batch]
  resources: [jobs]
  verbs: [get, list, watch, create, delete]
# The Job that stands for a run in its queue has no pods, so the operator reports the workers on it.
- apiGroups: [batch]
  resources: [jobs/status]
  verbs: [patch]
- apiGroups: [resource.k8s.io]
  resources: [resourceclaimtemplates]
  verbs: [get, create]
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch, patch, delete]
- apiGroups: [""]
  resources: [services, persistentvolumeclaims]
  verbs: [get, create]
# To remove the Service of a claim's server when its run has ended, and with it the token and the policy.
- apiGroups: [""]
  resources: [services]
  verbs: [delete]
# To let a claim grow.
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [patch]
# For the token with which a run's workers reach the server of its claim.
- apiGroups: [""]
  resources: [secrets]
  verbs: [create]
{{- if .Values.networkPolicy.enabled }}
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, create]
{{- end }}
- apiGroups: [""]
  resources: [events]
  verbs: [list, create]
# To say why Kueue holds a run back, and to tell a preemption from a deactivation.
- apiGroups: [kueue.x-k8s.io]
  resources: [workloads]
  verbs: [list]
{{- if not .Values.watchNamespaces }}
{{ include "mnist-operator.nodeRules" . }}
{{- end }}
{{- end }}

{{- define "mnist-operator.nodeRules" -}}
- apiGroups: [""]
  resources: [nodes]
  verbs: [get, list, watch]
{{- end }}
