{{- /* Only these paths: /admin and /metrics stay inside the cluster. */}}
{{- $paths := list "/v1" "/tokenize" "/detokenize" }}
{{- if .Values.ingress.enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "baton.metadata" (list . "api" (pick .Values.ingress "annotations")) | nindent 2 }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecret }}
  tls:
    - hosts: [{{ $.Values.ingress.host | quote }}]
      secretName: {{ quote . }}
  {{- end }}
  rules:
    - http:
        paths:
          {{- range $paths }}
          - path: {{ . }}
            pathType: Prefix
            backend:
              service: {name: {{ include "baton.name" $ }}, port: {name: http}}
          {{- end }}
      {{- with .Values.ingress.host }}
      host: {{ quote . }}
      {{- end }}
{{- end }}
{{- if .Values.httpRoute.enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "baton.metadata" (list . "api" (pick .Values.httpRoute "annotations")) | nindent 2 }}
spec:
  parentRefs: {{ toJson .Values.httpRoute.parentRefs }}
  {{- with .Values.httpRoute.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        {{- range $paths }}
        - path: {type: PathPrefix, value: {{ . }}}
        {{- end }}
      # No limit. Some gateways otherwise cut a stream after 15 s.
      timeouts: {request: 0s}
      backendRefs:
        - {name: {{ include "baton.name" . }}, port: {{ .Values.service.port }}}
{{- end }}
