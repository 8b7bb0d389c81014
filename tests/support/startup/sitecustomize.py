"""Runs at the start of each Python that the tests start, and speeds up Triton's interpreter if that is imported."""

import sys
from importlib.machinery import PathFinder

from quick_interpreter import speed_up


class InterpreterFinder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "triton.runtime.interpreter":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_speed_up(module):
            execute(module)
            speed_up(module)

        spec.loader.exec_module = execute_and_speed_up
        return spec


sys.meta_path.insert(0, InterpreterFinder)
