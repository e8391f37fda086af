{{- define "baton.redisPod" -}}
automountServiceAccountToken: false
containers:
  - name: redis
    image: {{ .Values.redis.image | quote }}
    {{- include "baton.confined" list | nindent 4 }}
    # Through a file, so that the password is on no command line.
    command:
      - sh
      - -c
      - printf 'requirepass "%s"\nsave ""\n' "$REDIS_PASSWORD" >/tmp/redis.conf && exec redis-server /tmp/redis.conf
    env:
      {{- include "baton.fromSecret" (list "REDIS_PASSWORD" (include "baton.secret" .) "redis-password") | nindent 6 }}
    ports:
      - {name: redis, containerPort: 6379}
    readinessProbe:
      tcpSocket: {port: redis}
      periodSeconds: 2
    livenessProbe:
      tcpSocket: {port: redis}
    resources: {{ toJson .Values.redis.resources }}
    volumeMounts:
      - {name: tmp, mountPath: /tmp}
volumes:
  - {name: tmp, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
{{- end }}

{{- if not .Values.redis.external.urlSecret }}
{{- $this := list . "redis" }}
# It keeps nothing on disk: workers announce themselves every second, and a client can send its chat
# again if a stored response is gone.
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "baton.metadata" $this | nindent 2 }}
spec:
  replicas: 1
  # Two at once would each list a part of the fleet.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "baton.selector" $this | nindent 6 }}
  template:
    {{- include "baton.pod" (dict "root" $ "component" "redis" "own" .Values.redis "spec" (include "baton.redisPod" .)) | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" $this | nindent 2 }}
spec:
  selector:
    {{- include "baton.selector" $this | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- end }}
