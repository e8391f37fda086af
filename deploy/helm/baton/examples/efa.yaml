# AWS Elastic Fabric Adapter on EKS. NOT RUN: written from the EKS user guide's page on EFA and
# the UCX FAQ (openucx/ucx, docs/source/faq.md). Add it to values that name a model.
#
# Nodes need the EFA device plugin, and all of them must be in one Availability Zone.
# Baton uses NIXL's UCX backend, whose transport for EFA is `srd`. The UCX in NIXL's wheel brings
# its own libibverbs but takes libefa from the image, and that pairing is untried. If it fails,
# workers stay unready and say that UCX opened no RDMA device: build NIXL against the image's UCX.
worker:
  requireRdma: true
  capabilities: [IPC_LOCK]
  resources:
    limits:
      # The instance's adapters divided by its GPUs.
      vpc.amazonaws.com/efa: 4
      # An eighth of the 5128 huge pages that the EFA driver sets aside.
      hugepages-2Mi: 1280Mi
  env:
    UCX_TLS: srd,cuda
monitoring:
  slowHandoffSeconds: 0.1
test:
  minGigabytesPerSecond: 5
