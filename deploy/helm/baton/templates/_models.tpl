{{/* The value `model` and the entries of `models`, in one form, and the flags that follow. */}}

{{/*
Gives a JSON list. Each has:
  model, name   its Hub id or folder, and its first served name
  suffix        of its components' names: "" for `model`, and "-NAME" for an entry
  several       whether the release has others
  flags         for every process that reads the model; routerFlags and workerFlags for those alone
  adapters      their paths, by name
  slo
  pools         the values of `prefill` and `decode`, each with its `role` and `component`
*/}}
{{- define "baton.models" -}}
{{- $values := .Values }}
{{- $entries := $values.models | default list }}
{{- if $values.model }}{{ $entries = prepend $entries (omit $values "worker" "prefill" "decode") }}{{ end }}
{{- $several := gt (len $entries) 1 }}
{{- $models := list }}
{{- range $index, $entry := $entries }}
{{- $suffix := .name | empty | ternary "" (printf "-%s" (.name | default "" | replace "." "-")) }}
{{- $names := .servedModelNames | default (compact (list .name)) }}
{{- $name := first $names | default .model }}

{{- $flags := dict "load-format" (.loadFormat | default "auto") }}
{{- include "baton.setFilled" (list $flags (dict
  "revision" .revision
  "max-model-len" .maxModelLen
  "quantization" .quantization
  "kv-cache-dtype" (eq (toString .kvCacheDtype) "auto" | ternary "" .kvCacheDtype)
  "hf-overrides" .hfOverrides)) }}

{{- $routerFlags := deepCopy (.routerFlags | default dict) }}
{{- include "baton.setFilled" (list $routerFlags (dict
  "served-model-name" $names
  "generation-config" (eq (toString .generationConfig) "auto" | ternary "" .generationConfig)
  "override-generation-config" .overrideGenerationConfig
  "default-chat-template-kwargs" .defaultChatTemplateKwargs)) }}

{{- $lora := .lora | default dict }}
{{- $modules := list }}
{{- range $adapter, $path := $lora.modules }}{{ $modules = append $modules (printf "%s=%s" $adapter $path) }}{{ end }}
{{- $workerFlags := dict "dtype" (.dtype | default "auto") }}
{{- include "baton.setFilled" (list $workerFlags (dict
  "speculative-config" .speculativeConfig
  "no-speculation" (eq (toString .speculation) "false")
  "served-model-name" (and $several $name)
  "serve-old-routers" (and $several (eq $index 0)))) }}
{{- if or $lora.enabled $modules }}
{{- include "baton.setFilled" (list $workerFlags (dict
  "enable-lora" true
  "lora-modules" $modules
  "max-loras" $lora.maxLoras
  "max-lora-rank" $lora.maxRank)) }}
{{- end }}

{{- $pools := list }}
{{- range $role := list "prefill" "decode" }}
{{- $pool := include "baton.pool" (list $values.worker (get $values $role) $entry.worker (get $entry $role)) | fromJson }}
{{- $pools = append $pools (merge (dict "role" $role "component" (print $role $suffix)) $pool) }}
{{- end }}

{{- $models = append $models (dict
  "model" .model "name" $name "suffix" $suffix "several" $several
  "flags" $flags "routerFlags" $routerFlags "workerFlags" $workerFlags "adapters" $lora.modules
  "slo" (merge (dict) (.slo | default dict) $values.slo) "pools" $pools) }}
{{- end }}
{{- toJson $models }}
{{- end -}}

{{/* Takes a pool's values, from the most common to its own, and gives JSON. Later ones override. */}}
{{- define "baton.pool" -}}
{{- $pool := dict "env" dict }}
{{- range $level := compact . }}
{{- /* A variable is replaced whole: two sources under one `valueFrom` would be invalid. */}}
{{- range $name, $_ := $level.env }}{{ $_ = unset $pool.env $name }}{{ end }}
{{- $pool = mergeOverwrite $pool (deepCopy $level) }}
{{- end }}
{{- toJson $pool }}
{{- end -}}

{{/* The components of all workers, as a JSON list. */}}
{{- define "baton.workerComponents" -}}
{{- $components := list }}
{{- range include "baton.models" . | fromJsonArray }}
{{- range .pools }}{{ $components = append $components .component }}{{ end }}
{{- end }}
{{- toJson $components }}
{{- end -}}

{{/* Takes a dict of flags, and gives a container's arguments. */}}
{{- define "baton.flags" -}}
{{- range $flag, $given := . }}
{{- range kindIs "slice" $given | ternary $given (list $given) }}
{{- if kindIs "bool" . }}
- --{{ if not . }}no-{{ end }}{{ $flag }}
{{- else }}
- {{ printf "--%s=%s" $flag (kindIs "string" . | ternary . (toJson .)) | quote }}
{{- end }}
{{- end }}
{{- end }}
{{- end -}}

{{/* Takes a model. */}}
{{- define "baton.modelArgs" -}}
- {{ .model | quote }}
{{- include "baton.flags" .flags }}
{{- end -}}
