"""Forecasts the next day of a series that has a trend and a weekly rhythm."""


# EVOLVE-BLOCK-START
def forecast(history):
    level, trend, week = history[0], 0.0, [0.0] * 7
    for day, value in enumerate(history):
        error = value - (level + trend + week[day % 7])
        level += trend + 0.9 * error
        trend += 0.3 * error
        week[day % 7] += 0.05 * error
    return level + trend + week[len(history) % 7]


# EVOLVE-BLOCK-END
