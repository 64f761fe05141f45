"""Packs items into bins of size 1, one item at a time, with no look ahead."""


# EVOLVE-BLOCK-START
def priority(item, space):
    """The item goes to the bin for which this is highest, among those that have the space."""
    left = space - item
    return 0.5 * left + 0.1 * space


# EVOLVE-BLOCK-END


def pack(items):
    """For each item, the number of its bin."""
    spaces, places = [], []
    for item in items:
        fitting = [number for number, space in enumerate(spaces) if space >= item]
        if not fitting:
            fitting = [len(spaces)]
            spaces.append(1.0)
        best = max(fitting, key=lambda number: priority(item, spaces[number]))
        spaces[best] -= item
        places.append(best)
    return places
