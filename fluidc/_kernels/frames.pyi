from typing import Any

class FeedForm:
    count: int | None
    is_frame: bool
    def __init__(
        self, given: dict[str, Any], prepared: dict[str, Any], count: int | None, is_frame: bool
    ) -> None: ...
    def prepare(self, feed: Any) -> dict[str, Any] | None: ...

class Batch:
    keys: tuple[Any, ...]
    arrays: list[Any]
    is_unnamed: bool
    stamp: object
    def __init__(self, keys: tuple[Any, ...], arrays: list[Any], is_unnamed: bool) -> None: ...

def with_states(feed: dict[str, Any], names: list[str], states: list[Any]) -> dict[str, Any]: ...
def first_reshaped(old: list[Any], new: list[Any]) -> int: ...
def indexed(arrays: list[Any], indices: list[Any]) -> list[Any]: ...

class Shortcut:
    def __init__(
        self,
        form: FeedForm,
        state_feeds: list[str],
        fetch_indices: list[Any],
        run: Any,
        context: Any,
        lock: Any,
    ) -> None: ...
    def step(self, streams: Any, feed: Any, keys: Any) -> Any: ...
