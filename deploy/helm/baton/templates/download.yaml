{{- if .Values.weights.download }}
{{- $this := list . "download" }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "baton.metadata" $this | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template:
    metadata:
      labels:
        {{- include "baton.selector" $this | nindent 8 }}
    spec:
      {{- include "baton.pod" . | nindent 6 }}
      {{- include "baton.identity" . | nindent 6 }}
      {{- include "baton.placement" (pick .Values.worker "nodeSelector" "tolerations") | trim | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: download
          {{- include "baton.image" . | nindent 10 }}
          {{- include "baton.confined" list | nindent 10 }}
          args:
            - download
            {{- include "baton.modelArgs" . | nindent 12 }}
          env:
            {{- include "baton.hubEnv" . | nindent 12 }}
            {{- include "baton.env" .Values.worker.env | trim | nindent 12 }}
          resources: {{ toJson .Values.router.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: tmp, mountPath: /cache}
            - {name: weights, mountPath: /weights}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- include "baton.volume" (list "weights" .Values.weights.volume) | nindent 8 }}
{{- end }}
