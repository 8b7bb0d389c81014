"""The CPU path. docs/cpu.md explains how its parts fit."""
