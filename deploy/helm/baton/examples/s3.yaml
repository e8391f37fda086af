# Weights from S3, and a chat template from a ConfigMap. NOT RUN against S3.
#
#   kubectl create secret generic s3 --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
#   kubectl create configmap chat-template --from-file=chat.jinja
#
# With a role for the pods in place of keys, set serviceAccountName and drop `envFrom`.
model: /weights/model
servedModelNames: [my-model]
weights:
  volume: {emptyDir: {}}
  offline: true
worker:
  initContainers:
    - &fetch
      name: fetch
      image: amazon/aws-cli:2.17.0
      args: [s3, sync, s3://BUCKET/my-model, /weights/model]
      env: [{name: HOME, value: /tmp}]
      envFrom: [{secretRef: {name: s3}}]
      volumeMounts:
        - {name: weights, mountPath: /weights}
        - {name: tmp, mountPath: /tmp}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
router:
  initContainers:
    - <<: *fetch
      args: [s3, sync, s3://BUCKET/my-model, /weights/model, --exclude, "*.safetensors"]
  args: [--chat-template=/etc/chat/chat.jinja]
  extraVolumes:
    - {name: chat-template, configMap: {name: chat-template}}
  extraVolumeMounts:
    - {name: chat-template, mountPath: /etc/chat}
