GATHER: int
SCATTER: int
PRODUCT: int
STRIP: int
STEP: int
CHUNK: int
TOKEN: int
SEQUENCE: int
SHARED: int
PARTIAL_SUM: int
OUTER: int
BEFORE: int
IN_LOOP: int
AFTER: int

def spread_width(width: int, itemsize: int) -> int: ...
