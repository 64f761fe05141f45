"""The score is 1 over the mean error of the forecasts, on a fixed set of made-up series."""

import random
import runpy
import statistics


def evaluate(program_path, seeds=range(12)):
    forecast = runpy.run_path(program_path)["forecast"]
    errors = []
    for rng in map(random.Random, seeds):
        slope, week = rng.uniform(-0.3, 0.3), [rng.gauss(0, 4) for _ in range(7)]
        series = [50 + slope * day + week[day % 7] + rng.gauss(0, 1) for day in range(70)]
        errors += [abs(forecast(series[:day]) - series[day]) for day in range(63, 70)]
    mean = statistics.fmean(errors)
    return {"combined_score": 1 / mean, "mean_error": mean}
