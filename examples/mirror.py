"""Copies a search to a second place while it runs: by itself, by a function, or by a command.

python examples/mirror.py ~/ray_results s3://serving/digits --by boto3
"""

import argparse
from pathlib import Path

import boto3
from digits import search

from tune_durable import DurableSyncConfig, Mirror

uploaded = set()


def upload_with_boto3(source, target):
    s3 = boto3.client("s3")
    bucket, _, prefix = target.removeprefix("s3://").partition("/")
    for file in Path(source).rglob("*"):
        if file.is_file() and (version := (file, file.stat().st_mtime_ns)) not in uploaded:
            s3.upload_file(str(file), bucket, f"{prefix}/{file.relative_to(source).as_posix()}")
            uploaded.add(version)


WAYS = {"itself": None, "boto3": upload_with_boto3, "aws": "aws s3 sync {source} {target}"}

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("storage_path")
parser.add_argument("target")
parser.add_argument("--by", choices=WAYS, nargs="+", default=["itself"])
arguments = parser.parse_args()

mirrors = [Mirror(f"{arguments.target}/{way}", sync=WAYS[way]) for way in arguments.by]
search(arguments.storage_path, DurableSyncConfig(mirrors=mirrors), trials=2, epochs=4)
