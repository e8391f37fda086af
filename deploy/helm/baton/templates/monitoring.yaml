{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "baton.metadata" (list . "metrics" (pick $monitoring "labels")) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "baton.release" . | nindent 6 }}
    matchExpressions:
      - key: app.kubernetes.io/component
        operator: In
        values: {{ prepend (include "baton.workerComponents" . | fromJsonArray) "router" | toJson }}
  podMetricsEndpoints:
    - port: http
      interval: {{ $monitoring.scrapeSeconds }}s
      relabelings:
        - {action: replace, targetLabel: fleet, replacement: {{ include "baton.fleet" . | quote }}}
        - action: replace
          targetLabel: component
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
        - action: replace
          targetLabel: model
          sourceLabels: [__meta_kubernetes_pod_annotation_baton_model]
{{- end }}
{{- if $monitoring.dashboards }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "baton.metadata" (list . "dashboards" (dict "labels" $monitoring.dashboardLabels)) | nindent 2 }}
data:
  {{- (.Files.Glob "dashboards/*.json").AsConfig | nindent 2 }}
{{- end }}
