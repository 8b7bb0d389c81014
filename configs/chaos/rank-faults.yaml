# One fault after another on a server of two or more ranks:
#   rankguard chaos configs/chaos/rank-faults.yaml
events:
  - {at: 1, fault: kill, rank: 1}
  - {at: 5, fault: freeze, rank: 0}
  - {at: 10, fault: hang, rank: 1}
  # A rank that is merely slow must cause no incident.
  - {at: 15, fault: slow, rank: 0, factor: 4, seconds: 5}
