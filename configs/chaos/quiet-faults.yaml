# Faults that kill nothing, on a server of two or more ranks:
#   rankguard chaos configs/chaos/quiet-faults.yaml
events:
  - {fault: cache_flip, rank: 1}
  - {fault: wrong_arithmetic, rank: 0}
  - {fault: device_back, rank: 0}
  # At this factor, the group is faster without the device.
  - {fault: slow_device, rank: 1, factor: 8}
  - {fault: device_back, rank: 1}
