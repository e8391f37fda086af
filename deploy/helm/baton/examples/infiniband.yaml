# InfiniBand or RoCE. NOT RUN: written from the UCX FAQ (openucx/ucx, docs/source/faq.md) and the
# example pod of Mellanox/k8s-rdma-shared-dev-plugin. Add it to values that name a model.
#
# Nodes need that device plugin, and GPUDirect RDMA in their driver. Their container runtime must
# not limit locked memory (LimitMEMLOCK=infinity): Kubernetes does not pass an added capability on
# to a process that is not root.
worker:
  requireRdma: true
  capabilities: [IPC_LOCK]
  resources:
    limits:
      # The name is the one in your device plugin's configuration.
      rdma/hca_shared_devices_a: 1
  env:
    # `rc` brings `ud` along to connect. Without `cuda`, UCX does not recognise GPU memory.
    # UCX_NET_DEVICES is left out, so that each worker takes the ports nearest its GPU.
    UCX_TLS: rc,cuda
    # For RoCE, as your fabric is set up (`show_gids` lists the indices):
    # UCX_IB_GID_INDEX: "3"
    # UCX_IB_TRAFFIC_CLASS: "106"
  # For RoCE, a pod also needs an interface on that network:
  # podAnnotations:
  #   k8s.v1.cni.cncf.io/networks: roce
monitoring:
  slowHandoffSeconds: 0.1
test:
  minGigabytesPerSecond: 5
