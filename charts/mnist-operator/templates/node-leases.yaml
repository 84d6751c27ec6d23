{{- /* A node's Lease shows that it is lost long before its status does. */}}
{{- if or (not .Values.watchNamespaces) .Values.rbac.readNodes }}
{{- $name := printf "%s-node-leases" (include "mnist-operator.fullname" .) -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: kube-node-lease
  labels:
    {{- include "mnist-operator.labels" . | nindent 4 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: kube-node-lease
  labels:
    {{- include "mnist-operator.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "mnist-operator.fullname" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
