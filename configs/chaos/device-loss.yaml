# Takes a server of three ranks down to one, and back to three.
events:
  - {fault: device_lost, rank: 2}
  - {fault: device_lost, rank: 1}
  - {fault: device_back, rank: 1}
  - {fault: device_back, rank: 2}
