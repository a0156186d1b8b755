"""The built-in model parts. Each is plain tinygrad, and can serve as a template for a custom one."""

from tinymesh.shell.nn.cells import GRU, LSTM, MinGRU
from tinymesh.shell.nn.durations import LogLogisticMixture, Weibull
from tinymesh.shell.nn.heads import MLP
from tinymesh.shell.nn.losses import cross_entropy, huber, pinball, poisson, squared_error
from tinymesh.shell.nn.pools import SoftmaxPool

__all__ = [
    "GRU",
    "LSTM",
    "MLP",
    "LogLogisticMixture",
    "MinGRU",
    "SoftmaxPool",
    "Weibull",
    "cross_entropy",
    "huber",
    "pinball",
    "poisson",
    "squared_error",
]
