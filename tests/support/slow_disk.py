"""Notes what is read ahead in this process, and can hold the reading up."""

import io
import os
import threading

from shardweave.sharding.weights import read_ahead


def is_reading():
    return any(thread.name == "shardweave-ahead" for thread in threading.enumerate())


class SlowDisk:
    def __init__(self, monkeypatch):
        self.reads = []
        """Each with its file's name, its offset and its size."""
        self.open_files = 0
        self.waiting = 0
        self.is_turning = threading.Event()
        self.is_turning.set()
        disk = self

        class File(io.FileIO):
            def __enter__(self):
                disk.open_files += 1
                return self

            def __exit__(self, *_):
                disk.open_files -= 1
                self.close()

            def readinto(self, piece):
                disk.waiting += 1
                disk.is_turning.wait(60)
                start = self.tell()
                count = super().readinto(piece)
                disk.reads.append((os.path.basename(self.name), start, count))
                return count

        monkeypatch.setattr(read_ahead, "open", lambda path, *_, **__: File(path), raising=False)
