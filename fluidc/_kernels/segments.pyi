# What "pool_sequences" gives.
SUM: int
AVERAGE: int
SQRT: int
MAX: int
