"""Triton kernels. They are checked in Triton's interpreter and compiled offline, and have never run on a GPU.

A kernel is compiled for the model's sizes. What changes between steps is listed in `do_not_specialize`, since Triton
would otherwise compile again when a count is 1 or a multiple of 16, or when a pointer's alignment changes.
"""
