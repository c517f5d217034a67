"""The whole models on fluidc."""

from weights import weight

from fluidc.bench.models import model_step


def fluidc_step(s, threads):
    return model_step(s, weight)
