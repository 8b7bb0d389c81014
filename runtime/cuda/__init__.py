"""A GPU as a rank's device. This code has never run on one.

Only card.py, nccl.py and virtual_memory.py call CUDA. With TRITON_INTERPRET=1 a stand-in takes their place, and
all the rest runs on the host.
"""
