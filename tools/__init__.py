"""What the commands other than `serve` do: load a server, inject faults, and prove a machine."""
