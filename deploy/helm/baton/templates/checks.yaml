{{- /* What the schema cannot say. */}}
{{- if not (or .Values.model .Values.models) }}
{{- fail "Set model to a Hub id, or to a folder under /weights. For several, set models." }}
{{- end }}
{{- if not .Values.image.repository }}
{{- fail "Set image.repository to an image built from Baton's Dockerfile." }}
{{- end }}

{{- if not .Values.model }}
{{- $own := pick .Values "revision" "loadFormat" "dtype" "quantization" "kvCacheDtype" "maxModelLen" "hfOverrides" "servedModelNames" "generationConfig" "overrideGenerationConfig" "defaultChatTemplateKwargs" "routerFlags" "speculativeConfig" }}
{{- $_ := set $own "speculation" (eq (toString .Values.speculation) "false") }}
{{- $_ = set $own "lora" (values (.Values.lora | default dict) | compact) }}
{{- range $key, $value := $own }}
{{- if and $value (ne (toString $value) "auto") }}
{{- fail (printf "%s belongs to model, which is not set: move it into the entries of models." $key) }}
{{- end }}
{{- end }}
{{- end }}

{{- $weights := .Values.weights }}
{{- $routers := .Values.router.weights | default dict }}
{{- $routersEmpty := and (hasKey ($routers.volume | default dict) "emptyDir") (not (or .Values.initContainers .Values.router.initContainers)) }}
{{- $taken := dict }}
{{- $fromHub := false }}
{{- range $model := include "baton.models" . | fromJsonArray }}
{{- $names := concat (get .routerFlags "served-model-name" | default (list .name) | uniq) (keys (.adapters | default dict)) }}
{{- range append $names (printf "%s-decode%s" (include "baton.name" $) .suffix) }}
{{- if hasKey $taken . }}
{{- fail (printf "Two models or adapters would both have the name %s." .) }}
{{- end }}
{{- $_ := set $taken . true }}
{{- end }}
{{- $folder := hasPrefix "/" .model }}
{{- $fromHub = or $fromHub (not $folder) }}
{{- if and $folder .flags.revision }}
{{- fail (printf "revision is for a Hub id, and %s is a folder." .model) }}
{{- end }}
{{- if and (not $weights.volume) (or (include "baton.offline" $weights) (hasPrefix "/weights" .model)) }}
{{- fail "The weights have to come from a volume: set weights.volume." }}
{{- end }}
{{- if and $routersEmpty (or $routers.offline (hasPrefix "/weights" .model)) }}
{{- fail "Routers would find no tokenizer in an empty router.weights.volume: fill it with router.initContainers." }}
{{- end }}
{{- if and (hasKey .workerFlags "no-speculation") (hasKey .workerFlags "speculative-config") }}
{{- fail (printf "%s has a speculativeConfig, but its speculation is false." .name) }}
{{- end }}
{{- range .pools }}
{{- if and $.Values.planner.enabled (gt (int .replicas) (int .maxReplicas)) }}
{{- fail (printf "%s.replicas is over %s.maxReplicas for %s." .role .role $model.name) }}
{{- end }}
{{- end }}
{{- range $name, $target := pick .slo "ttftSeconds" "tpotSeconds" }}
{{- if or (lt (float64 $target) 0.001) (gt (float64 $target) 75.0) }}
{{- fail (printf "slo.%s must be from 0.001 to 75, the range that routers measure." $name) }}
{{- end }}
{{- end }}
{{- end }}

{{- if and $weights.download (not $fromHub) }}
{{- fail "weights.download is for a Hub id, and every model is a folder." }}
{{- end }}
{{- if and $weights.download (hasKey $weights.volume "emptyDir") }}
{{- fail "weights.download needs a weights.volume that pods share, not an emptyDir." }}
{{- end }}
{{- if and (not $routers.volume) (or $routers.subPath $routers.offline) }}
{{- fail "router.weights.subPath and router.weights.offline need router.weights.volume." }}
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
