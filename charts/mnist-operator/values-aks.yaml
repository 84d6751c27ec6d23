# For GPU node pools on AKS. See docs/gpu-pools.md.
# The pool needs NVIDIA's device plugin, which AKS installs only on its managed GPU pools.
defaults:
  gpu:
    resourceName: nvidia.com/gpu
    nodeSelector:
      kubernetes.azure.com/accelerator: nvidia
    tolerations:
      # The taint that AKS's guide creates the pool with.
      - {key: sku, operator: Equal, value: gpu, effect: NoSchedule}
      # For a spot pool, add:
      # - {key: kubernetes.azure.com/scalesetpriority, operator: Equal, value: spot, effect: NoSchedule}
  # A built-in class. Each run gets an Azure Files share.
  storage:
    claimTemplate: {size: 5Gi, storageClassName: azurefile-csi, accessModes: [ReadWriteMany]}
