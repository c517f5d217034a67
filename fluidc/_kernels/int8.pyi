from fluidc._kernels.choices import Array, Choice

choice: Choice
by_rows: Choice
DEEPEST: int
LARGEST_CODE: int

def select(name: str | None) -> None: ...
def packed_size(k: int, n: int) -> int: ...
def pack(codes: Array, balance: Array | None, scales: Array) -> Array: ...
