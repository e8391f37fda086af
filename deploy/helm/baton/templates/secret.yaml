{{- if not .Values.secrets.fleet }}
{{- /* New values would split the fleet during a rollout, so an upgrade keeps those it finds. */}}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "baton.secret" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "baton.metadata" (list . "fleet") | nindent 2 }}
data:
  {{- range list "fleet-token" "admin-key" "redis-password" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
