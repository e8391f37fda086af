# AWS Elastic Fabric Adapter on EKS. NOT RUN: written from the EKS user guide's page on EFA.
# Add it to values that name a model.
#
# Nodes need the EFA device plugin, and all of them must be in one Availability Zone.
# NIXL recommends its LIBFABRIC backend on EFA, and takes libfabric and hwloc from the image:
# build on a BASE that has run AWS's EFA installer and has libhwloc15. Without them, workers stay
# unready and say so. With the stock image, try `nixlBackend: UCX` and `env: {UCX_TLS: "srd,cuda"}`.
worker:
  nixlBackend: LIBFABRIC
  requireRdma: true
  capabilities: [IPC_LOCK]
  resources:
    limits:
      # The instance's adapters divided by its GPUs.
      vpc.amazonaws.com/efa: 4
      # An eighth of the 5128 huge pages that the EFA driver sets aside.
      hugepages-2Mi: 1280Mi
monitoring:
  slowHandoffSeconds: 0.1
test:
  minGigabytesPerSecond: 5
