{{- if .Values.monitoring.alerts }}
{{- $fleet := printf "fleet=%q" (include "baton.fleet" .) }}
{{- $runbook := .Values.monitoring.runbookUrl }}
{{- $budget := divf (subf 100 .Values.slo.percentile) 100 }}
{{- /* The bounds of the routers' histograms. A target between two counts as the higher one. */}}
{{- $bounds := list 0.001 0.0015 0.002 0.003 0.005 0.0075 0.01 0.015 0.02 0.03 0.05 0.075 0.1 0.15 0.2 0.3 0.5 0.75 1.0 1.5 2.0 3.0 5.0 7.5 10.0 15.0 20.0 30.0 50.0 75.0 }}
{{- $of := "{{ with $labels.model }} for {{ . }}{{ end }}" }}
{{- $windows := list "5m" "30m" "1h" "6h" }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "baton.metadata" (list . "alerts" (pick .Values.monitoring "labels")) | nindent 2 }}
spec:
  groups:
    - name: baton-slo
      rules:
        {{- range include "baton.models" . | fromJsonArray }}
        {{- /* With one model, routers leave the label out. */}}
        {{- $fleet := .several | ternary (printf "%s, model=%q" $fleet .name) $fleet }}
        {{- range $slo, $target := dict "ttft" .slo.ttftSeconds "tpot" .slo.tpotSeconds }}
        {{- $le := 0.0 }}
        {{- range reverse $bounds }}{{ if ge . (float64 $target) }}{{ $le = . }}{{ end }}{{ end }}
        {{- range $windows }}
        - record: baton:slo_misses:ratio_rate{{ . }}
          labels: {slo: {{ $slo }}}
          expr: >-
            1 - sum by (fleet, model) (rate(baton_{{ $slo }}_seconds_bucket{ {{- $fleet }}, le=~"{{ toString $le | replace "." "[.]" }}([.]0)?"}[{{ . }}]))
            / sum by (fleet, model) (rate(baton_{{ $slo }}_seconds_count{ {{- $fleet }}}[{{ . }}]))
        {{- end }}
        {{- end }}
        {{- end }}
        {{- range $windows }}
        - record: baton:slo_misses:ratio_rate{{ . }}
          labels: {slo: errors}
          expr: >-
            sum by (fleet, model) (rate(baton_requests_total{ {{- $fleet }}, outcome=~"failed|unavailable"}[{{ . }}]))
            / sum by (fleet, model) (rate(baton_requests_total{ {{- $fleet }}}[{{ . }}]))
        {{- end }}
        {{- /* The long window shows that it matters, and the short one that it still goes on. */}}
        {{- range list (list "Fast" "1h" "5m" 14.4 "critical") (list "Slow" "6h" "30m" 6 "warning") }}
        {{- $limit := minf (mulf (index . 3) $budget) 0.9 }}
        - alert: BatonSloBurn{{ index . 0 }}
          expr: >-
            baton:slo_misses:ratio_rate{{ index . 1 }}{ {{- $fleet }}} > {{ $limit }}
            and baton:slo_misses:ratio_rate{{ index . 2 }}{ {{- $fleet }}} > {{ $limit }}
          for: 2m
          labels: {severity: {{ index . 4 }}}
          annotations:
            summary: Too many requests{{ $of }} miss the {{ "{{ $labels.slo }}" }} objective.
            runbook_url: {{ $runbook }}#batonsloburn{{ index . 0 | lower }}
        {{- end }}
    - name: baton-fleet
      rules:
        - record: baton:prefill_share:ratio_rate5m
          expr: >-
            max by (fleet, model, role) (rate(baton_fleet_prefilled_tokens_total{ {{- $fleet }}}[5m]))
            / max by (fleet, model, role) (baton_fleet_prefill_tokens_per_second{ {{- $fleet }}})
            / (max by (fleet, model, role) (baton_fleet_workers{ {{- $fleet }}, state="ready"}) > 0)
        - alert: BatonNoDecodeWorker
          expr: >-
            max by (fleet, model) (baton_fleet_workers{ {{- $fleet }}, role="decode", state="ready"}) == 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: No decode worker is ready{{ $of }}, so requests fail.
            runbook_url: {{ $runbook }}#batonnodecodeworker
        - alert: BatonNoRouter
          expr: absent(baton_sequences{ {{- $fleet }}})
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: No router reports metrics.
            runbook_url: {{ $runbook }}#batonnorouter
        - alert: BatonEngineStalled
          # It looks back, because the liveness probe soon replaces the worker.
          expr: >-
            max by (fleet, model, role) (max_over_time(baton_fleet_workers{ {{- $fleet }}, state="stalled"}[10m])) > 0
          labels: {severity: warning}
          annotations:
            summary: The engine of a {{ "{{ $labels.role }}" }} worker stalled.
            runbook_url: {{ $runbook }}#batonenginestalled
        - alert: BatonPrefillPoolIdle
          # Each side is the share of its time that a worker of the pool spends on prompts.
          expr: >-
            baton:prefill_share:ratio_rate5m{ {{- $fleet }}, role="decode"} > 0.2
            and on (fleet, model) baton:prefill_share:ratio_rate5m{ {{- $fleet }}, role="prefill"} < 0.02
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: The prefill pool is idle while prompts stall the decode workers' streams.
            runbook_url: {{ $runbook }}#batonprefillpoolidle
        - alert: BatonForeignWorker
          # Not by model: routers list such a worker with the first.
          expr: max by (fleet, role) (baton_fleet_workers{ {{- $fleet }}, state="foreign"}) > 0
          # A rollout to another model has such workers for a while.
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: A {{ "{{ $labels.role }}" }} worker serves another model or tokenizer than the routers.
            runbook_url: {{ $runbook }}#batonforeignworker
        - alert: BatonHandoffsSlow
          expr: >-
            histogram_quantile(0.9, sum by (fleet, model, le) (rate(baton_handoff_seconds_bucket{ {{- $fleet }}}[5m])))
            > {{ .Values.monitoring.slowHandoffSeconds }}
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: One handoff in ten takes over {{ .Values.monitoring.slowHandoffSeconds }} s.
            runbook_url: {{ $runbook }}#batonhandoffsslow
        - alert: BatonHandoffsFailing
          expr: >-
            sum by (fleet, model) (rate(baton_handoffs_total{ {{- $fleet }}, outcome="failed"}[5m]))
            / sum by (fleet, model) (rate(baton_handoffs_total{ {{- $fleet }}}[5m])) > 0.05
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Over 5% of handoffs fail.
            runbook_url: {{ $runbook }}#batonhandoffsfailing
        - alert: BatonStreamsResumed
          expr: >-
            sum by (fleet, model) (increase(baton_resumes_total{ {{- $fleet }}, cause="lost_worker"}[10m])) > 0
          # Longer than the window, so that one lost worker is not enough.
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Streams keep being resumed because workers are lost.
            runbook_url: {{ $runbook }}#batonstreamsresumed
        - alert: BatonShedding
          expr: >-
            sum by (fleet, model) (rate(baton_requests_total{ {{- $fleet }}, outcome="shed"}[5m]))
            / sum by (fleet, model) (rate(baton_requests_total{ {{- $fleet }}}[5m])) > 0.01
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: Over 1% of requests{{ $of }} are refused with 429.
            runbook_url: {{ $runbook }}#batonshedding
        - alert: BatonRedisDown
          expr: min by (fleet) (baton_redis_up{ {{- $fleet }}}) == 0
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: A router cannot reach Redis, so it finds no new workers.
            runbook_url: {{ $runbook }}#batonredisdown
        {{- if .Values.secrets.keysFile }}
        - alert: BatonKeysFileBad
          expr: min by (fleet) (baton_keys_file_ok{ {{- $fleet }}}) == 0
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: The keys file was changed to one that cannot be read, so no router can start.
            runbook_url: {{ $runbook }}#batonkeysfilebad
        {{- end }}
{{- end }}
