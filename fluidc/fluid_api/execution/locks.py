"""Locks for short stretches of bookkeeping."""

from __future__ import annotations

import os
import threading


def fork_safe_lock() -> threading.RLock:
    """A lock for a whole module. A fork waits for it, so no child finds it taken for ever.

    A signal handler can take it while the thread that it has interrupted holds it.
    """
    lock = threading.RLock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock
