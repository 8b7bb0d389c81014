# For a server that spans hosts. `rankguard status` shows which rank is where: choose one away from the front.
events:
  - {fault: host_lost, rank: 1}
  - {at: 30, fault: device_back, rank: 1}
