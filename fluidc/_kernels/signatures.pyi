OTHER: int
ABSENT: int
DENSE: int
STRIDED: int

class Signature:
    def __init__(self, inputs: list[list[list[int]]]) -> None: ...

def kind_of(value: object) -> int: ...
