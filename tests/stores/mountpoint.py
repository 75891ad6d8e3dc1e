"""A mock of Mountpoint for Amazon S3, after its SEMANTICS.md: `python mountpoint.py BUCKET MOUNT`.

It has `--allow-delete` and `--allow-overwrite`. A file in the folder BUCKET stands for an object.
"""

import errno
import os
import stat
import sys
from collections import Counter
from pathlib import Path

from fuse import FUSE, FuseOSError, Operations


class Mountpoint(Operations):
    def __init__(self, bucket):
        self._bucket = Path(bucket)
        #: Folders that only this mount knows, since no object lies in them yet.
        self._new_folders = set()
        #: What each open file has been given. It becomes an object on `flush` or `fsync`.
        self._writing = {}
        self._readers = Counter()
        self._handles = {}

    def _object(self, path):
        return self._bucket / path.lstrip("/")

    def getattr(self, path, fh=None):
        if path in self._writing:
            return {"st_mode": stat.S_IFREG | 0o644, "st_size": len(self._writing[path])}
        if path in self._new_folders:
            return {"st_mode": stat.S_IFDIR | 0o755}
        status = self._object(path).stat()
        return {name: getattr(status, name) for name in ("st_mode", "st_size", "st_mtime")}

    def readdir(self, path, fh):
        stored = os.listdir(self._object(path)) if self._object(path).is_dir() else []
        local = [Path(each) for each in (*self._writing, *self._new_folders)]
        return {".", "..", *stored, *(each.name for each in local if each.parent == Path(path))}

    def mkdir(self, path, mode):
        self._new_folders.add(path)

    def rmdir(self, path):
        if path not in self._new_folders:
            raise FuseOSError(errno.EPERM if self._object(path).exists() else errno.ENOENT)
        if len(self.readdir(path, None)) > 2:
            raise FuseOSError(errno.ENOTEMPTY)
        self._new_folders.remove(path)

    def create(self, path, mode):
        return self.open(path, os.O_WRONLY | os.O_TRUNC)

    def open(self, path, flags):
        writes = bool(flags & os.O_TRUNC)
        only_appends = flags & os.O_WRONLY and not writes
        if path in self._writing or only_appends or (writes and self._readers[path]):
            raise FuseOSError(errno.EPERM)
        if writes:
            self._writing[path] = bytearray()
        else:  # Also with O_RDWR: it opens, and the first write fails.
            self._readers[path] += 1
        handle = max(self._handles, default=0) + 1
        self._handles[handle] = "writing" if writes else "reading"
        return handle

    def read(self, path, size, offset, fh):
        if self._handles[fh] != "reading":
            raise FuseOSError(errno.EBADF)
        with self._object(path).open("rb") as file:
            return os.pread(file.fileno(), size, offset)

    def write(self, path, data, offset, fh):
        if self._handles[fh] != "writing":
            raise FuseOSError(errno.EBADF)
        if offset != len(self._writing[path]):
            raise FuseOSError(errno.EINVAL)
        self._writing[path] += data
        return len(data)

    def flush(self, path, fh):
        if self._handles[fh] == "writing":
            self._handles[fh] = "written"
            self._object(path).parent.mkdir(parents=True, exist_ok=True)
            self._object(path).write_bytes(self._writing.pop(path))
            self._new_folders -= set(map(str, Path(path).parents))

    def fsync(self, path, datasync, fh):
        self.flush(path, fh)

    def release(self, path, fh):
        self.flush(path, fh)
        if self._handles.pop(fh) == "reading":
            self._readers[path] -= 1

    def unlink(self, path):
        if path in self._writing:
            raise FuseOSError(errno.EPERM)
        self._object(path).unlink()
        # A folder is only a prefix, and goes with its last object.
        for folder in Path(path).parents[:-1]:
            if not os.listdir(self._object(str(folder))):
                self._object(str(folder)).rmdir()
                if len(self.readdir(str(folder), None)) > 2:
                    self._new_folders.add(str(folder))

    def rename(self, old, new):
        raise FuseOSError(errno.ENOSYS)

    def _refuse(self, *_):
        raise FuseOSError(errno.EPERM)

    truncate = chmod = chown = link = symlink = _refuse


if __name__ == "__main__":
    options = {"atomic_o_trunc": True, "hard_remove": True, "big_writes": True}
    options |= dict.fromkeys(["attr_timeout", "entry_timeout"], 0)
    mock = Mountpoint(sys.argv[1])
    FUSE(mock, sys.argv[2], foreground=True, nothreads=True, fsname="mountpoint-s3", **options)
