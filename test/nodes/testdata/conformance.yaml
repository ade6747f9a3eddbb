# What Kubernetes' storage suite may expect of the chart with the test driver. The test adds the StorageClass.
SnapshotClass: {FromExistingClassName: local}
VolumeAttributesClass: {FromExistingClassName: fast}
DriverInfo:
  Name: test.csi-node-provisioner.io
  SupportedSizeRange: {Min: 4Mi}
  SupportedMountOption: {noatime: {}}
  TopologyKeys: [test.csi-node-provisioner.io/node]
  Capabilities:
    persistence: true
    block: true
    exec: true
    fsGroup: true
    multipods: true
    singleNodeVolume: true
    topology: true
    capacity: true
    controllerExpansion: true
    nodeExpansion: true
    snapshotDataSource: true
    pvcDataSource: true
    readWriteOncePod: true
    multiplePVsSameID: true
    capReadOnlyMany: true
    FSResizeFromSourceNotSupported: true
  StressTestOptions: {NumPods: 5, NumRestarts: 3}
  VolumeSnapshotStressTestOptions: {NumPods: 3, NumSnapshots: 5}
  VolumeModifyStressTestOptions: {NumPods: 5}
Timeouts: {PodStart: 2m, PodStartSlow: 3m, ClaimProvision: 2m, PVDelete: 2m, PVDeleteSlow: 3m}
