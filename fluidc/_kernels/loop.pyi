STRIP: int
STEP: int
CHUNK: int
TOKEN: int
SEQUENCE: int
SHARED: int
PARTIAL_SUM: int
OUTER: int
SCRATCH_KINDS: tuple[int, ...]
