"""Filesystems as the journal pickles them."""

import io
import pickle

import pyarrow.fs

from tune_durable.storage import filesystems


def pickled_without_keys(filesystem):
    class Pickler(pickle.Pickler):
        def reducer_override(self, thing):
            if isinstance(thing, pyarrow.fs.FileSystem) or filesystems.is_fsspec(thing):
                return filesystems.keyless(thing)
            return NotImplemented

    Pickler(stream := io.BytesIO()).dump(filesystem)
    return stream.getvalue()
