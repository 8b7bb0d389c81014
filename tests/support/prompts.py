import random


def prompt(length, seed=0):
    """Token ids that every test model has. Those from 500 up are left for tests that need a token of their own."""
    generator = random.Random(seed)
    return [generator.randrange(3, 500) for _ in range(length)]
