{{- if .Values.networkPolicy.enabled }}
# The release's pods may reach each other on any port, since UCX picks its own. UCX checks no
# token, so this is what keeps other pods away from the workers' memory.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "baton.metadata" (list . "fleet") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "baton.release" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "baton.release" . | nindent 14 }}
{{- $policy := .Values.networkPolicy }}
{{- range $component := prepend (include "baton.workerComponents" . | fromJsonArray) "router" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "baton.metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "baton.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      {{- with eq $component "router" | ternary $policy.clients $policy.scrapers }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
{{- end }}
