PADDED: int
END_TO_END: int
PACKED: int
ORDER: int
PLACE: int
RANKED: int
RANK: int
ORDER_ROWS: int
