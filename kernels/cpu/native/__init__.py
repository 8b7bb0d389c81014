"""Sources of the machine code. They are imported only to be compiled, and nothing in them allocates or raises."""
