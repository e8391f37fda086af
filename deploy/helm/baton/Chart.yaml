apiVersion: v2
name: baton
description: Serves hybrid language models on separate prefill and decode workers
type: application
version: 0.1.0
appVersion: 0.1.0
# For the sleep action of a preStop hook.
kubeVersion: ">=1.30.0-0"
