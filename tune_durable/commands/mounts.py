"""The settings that a shared mount needs. Its caches cannot be seen from one machine."""

import os
import re
from pathlib import Path

import psutil

_SETTINGS = {
    "rclone": "--dir-cache-time 1s, and without --vfs-cache-mode",
    "s3fs": "-o stat_cache_expire=1",
    "gcsfuse": "--implicit-dirs --metadata-cache-ttl-secs=0 --metadata-cache-negative-ttl-secs=0",
    "mountpoint-s3": "--allow-delete --allow-overwrite --metadata-ttl minimal",
    "blobfuse2": "--attr-cache-timeout=0 --file-cache-timeout=0 -o direct_io",
    "nfs": "-o actimeo=1,lookupcache=positive",
}


def mount_advice(folder: str) -> str | None:
    real = Path(os.path.realpath(folder))
    above = [
        each for each in psutil.disk_partitions(all=True) if real.is_relative_to(each.mountpoint)
    ]
    # Of two mounts in one place, the later hides the earlier.
    mount = max(reversed(above), key=lambda each: len(each.mountpoint), default=None)
    if mount is None:
        return None
    # A FUSE program gives its name as the type's second half, or else as the device.
    names = [mount.device] if mount.fstype == "fuse" else re.split(r"\.|(?<=nfs)4", mount.fstype)
    for name in names:
        if name in _SETTINGS:
            return (
                f"{mount.mountpoint} is mounted by {name}, whose cache can hide what other "
                f"machines write. Mount it on every node with {_SETTINGS[name]}."
            )
    return None
