# For GPU node pools on GKE Standard. See docs/gpu-pools.md.
# The pool needs NVIDIA driver 580 or newer, and the cluster the Filestore CSI driver.
defaults:
  gpu:
    resourceName: nvidia.com/gpu
    # With several kinds of GPU, choose one, as in {cloud.google.com/gke-accelerator: nvidia-l4}.
    nodeSelector: {}
    tolerations:
      - {key: nvidia.com/gpu, operator: Equal, value: present, effect: NoSchedule}
  # Create this ReadWriteMany claim in each namespace that trains. A claim for each run would be a
  # Filestore instance for each run.
  storage:
    claimName: mnist-runs
