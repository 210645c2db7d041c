"""What the idle devices of every system share: their size, and a count of their replies."""

import sys
import threading

WEIGHTS = 562


def counted():
    """A list to append to at each reply. Its length is printed for each line of standard input."""
    replies = []

    def answer():
        for _ in sys.stdin:
            print(len(replies), flush=True)

    threading.Thread(target=answer, daemon=True).start()
    return replies
