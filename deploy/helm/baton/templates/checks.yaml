{{- /* What the schema cannot say. */}}
{{- if not .Values.model }}
{{- fail "Set model to a Hub id, or to a folder under /weights." }}
{{- end }}
{{- if not .Values.image.repository }}
{{- fail "Set image.repository to an image built from Baton's Dockerfile." }}
{{- end }}
{{- $folder := hasPrefix "/" .Values.model }}
{{- if and $folder (or .Values.revision .Values.weights.download) }}
{{- fail "revision and weights.download are for a Hub id, and model is a folder." }}
{{- end }}
{{- if and (not .Values.weights.volume) (or (include "baton.offline" .Values.weights) (hasPrefix "/weights" .Values.model)) }}
{{- fail "The weights have to come from a volume: set weights.volume." }}
{{- end }}
{{- if and .Values.weights.download (hasKey .Values.weights.volume "emptyDir") }}
{{- fail "weights.download needs a weights.volume that pods share, not an emptyDir." }}
{{- end }}
{{- with .Values.router.weights }}
{{- if and (not .volume) (or .subPath .offline) }}
{{- fail "router.weights.subPath and router.weights.offline need router.weights.volume." }}
{{- end }}
{{- $filled := or $.Values.initContainers $.Values.router.initContainers }}
{{- if and (hasKey (.volume | default dict) "emptyDir") (not $filled) (or .offline (hasPrefix "/weights" $.Values.model)) }}
{{- fail "Routers would find no tokenizer in an empty router.weights.volume: fill it with router.initContainers." }}
{{- end }}
{{- end }}
{{- range $role := list "prefill" "decode" }}
{{- $pool := get $.Values $role }}
{{- if and $.Values.planner.enabled (gt (int $pool.replicas) (int $pool.maxReplicas)) }}
{{- fail (printf "%s.replicas is over %s.maxReplicas." $role $role) }}
{{- end }}
{{- end }}
{{- if and .Values.planner.enabled (lt (int .Values.planner.windowSeconds) (int .Values.planner.intervalSeconds)) }}
{{- fail "planner.windowSeconds is under planner.intervalSeconds." }}
{{- end }}
{{- if and .Values.redis.external.caSecret (not .Values.redis.external.urlSecret) }}
{{- fail "redis.external.caSecret needs redis.external.urlSecret." }}
{{- end }}
{{- if and .Values.ingress.enabled .Values.ingress.tlsSecret (not .Values.ingress.host) }}
{{- fail "ingress.tlsSecret needs ingress.host." }}
{{- end }}
{{- if and .Values.httpRoute.enabled (not .Values.httpRoute.parentRefs) }}
{{- fail "httpRoute.enabled needs httpRoute.parentRefs." }}
{{- end }}
{{- range $name := list "ttftSeconds" "tpotSeconds" }}
{{- $target := get $.Values.slo $name | float64 }}
{{- if or (lt $target 0.001) (gt $target 75.0) }}
{{- fail (printf "slo.%s must be from 0.001 to 75, the range that routers measure." $name) }}
{{- end }}
{{- end }}
