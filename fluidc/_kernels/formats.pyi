FULL: int
BFLOAT16: int
INT8: int
INT8_BY_ROWS: int
INT16: int
DECODED: int

def use_own_kernels() -> None: ...
