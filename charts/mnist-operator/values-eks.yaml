# For EKS nodes with an NVIDIA AMI. See docs/gpu-pools.md.
# AL2023 nodes need NVIDIA's device plugin, and the cluster the EFS CSI driver.
defaults:
  gpu:
    resourceName: nvidia.com/gpu
    # With several kinds of GPU, choose one, as in {node.kubernetes.io/instance-type: g6.12xlarge}.
    nodeSelector: {}
    # Taint the node group with this key to keep other pods off it.
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # Create this class for your EFS file system. Each run gets an access point of it.
  storage:
    claimTemplate: {size: 5Gi, storageClassName: efs-sc, accessModes: [ReadWriteMany]}
