{{/* MNIST_OPERATOR_DEFAULTS: the values under `defaults` that are set, over the chart's images.
     The kubelet would expand $(NAME) in it. */}}
{{- define "mnist-operator.defaults" -}}
{{- $defaults := dict "image" (include "mnist-operator.image" (list . "trainer")) "imagePullPolicy" .Values.image.pullPolicy -}}
{{- $_ := set $defaults "supervisorImage" (include "mnist-operator.image" (list . "supervisor")) -}}
{{- $_ := set $defaults "imageHasSupervisor" (has (.Values.defaults.image | default "") (list "" $defaults.image)) -}}
{{- /* Not in values.yaml, where Helm would merge it with another kind of storage. */ -}}
{{- $_ := set $defaults "storage" (dict "claimTemplate" (dict "size" "10Gi")) -}}
{{- range $key, $value := .Values.defaults -}}
{{- if $value }}{{ $_ := set $defaults $key $value }}{{ end -}}
{{- end -}}
{{- if kindIs "map" .Values.defaults.podSecurityContext -}}
{{- $security := dict -}}
{{- range $key, $value := .Values.defaults.podSecurityContext -}}
{{- /* Not `if $value`: 0 and false are settings. */ -}}
{{- if not (has (toJson $value) (list "null" "\"\"")) }}{{ $_ := set $security $key $value }}{{ end -}}
{{- end -}}
{{- $_ := set $defaults "podSecurityContext" $security -}}
{{- end -}}
{{- toJson $defaults | replace "$" "$$" -}}
{{- end }}

{{/* MNIST_OPERATOR_NETWORK_POLICY: who may read a trainer's metrics and progress. */}}
{{- define "mnist-operator.networkPolicy" -}}
{{- if .Values.networkPolicy.enabled -}}
{{- $namespace := dict "matchLabels" (dict "kubernetes.io/metadata.name" .Release.Namespace) -}}
{{- $pods := dict "matchLabels" (include "mnist-operator.selectorLabels" . | fromYaml) -}}
{{- $operator := dict "namespaceSelector" $namespace "podSelector" $pods -}}
{{- dict "metricsFrom" (prepend (.Values.networkPolicy.metricsFrom | default list) $operator) | toJson -}}
{{- end -}}
{{- end }}

{{- define "mnist-operator.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
{{- end }}
