"""The same measure on other series."""

import evaluator


def evaluate(program_path):
    return evaluator.evaluate(program_path, seeds=range(100, 160))
