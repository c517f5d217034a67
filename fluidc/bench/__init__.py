"""`fluidc bench`: how fast this machine runs a few models, and what more threads gain."""

from fluidc.bench.timing import report
from fluidc.bench.workloads import chosen
