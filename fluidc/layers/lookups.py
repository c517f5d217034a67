__all__: list[str] = []
embedding_v2 = one_hot_v2 = None
