"""The score is how full the bins are. The items are random, so each seed gives new cases."""

import random
import runpy


def evaluate(program_path):
    items = [random.uniform(0.05, 0.7) for _ in range(200)]
    places = runpy.run_path(program_path)["pack"](items)
    loads = {}
    for item, place in zip(items, places, strict=True):
        loads[place] = loads.get(place, 0) + item
    if max(loads.values()) > 1 + 1e-9:
        return {"combined_score": 0.0, "error": "a bin is too full"}
    return {"combined_score": sum(items) / len(loads), "bins": len(loads)}
