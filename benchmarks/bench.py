"""Runs each benchmark's contenders in turn, and keeps every sample."""

import json
import subprocess
import sys
import tempfile
from collections import defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path

import psutil

import tune_durable
from benchmarks import growth
from benchmarks.resuming import KILL_AHEAD, UNFINISHED
from tests.support.drivers import ROOT, environment
from tests.support.proxy import Proxy
from tests.support.s3 import Bucket, Server
from tune_durable.journal.names import JOURNAL
from tune_durable.storage.location import locate

NEAR, FAR = 0.02, 0.1
FLOOR, PYARROW, S3FS = (
    "plain Ray, local folder",
    "plain Ray, S3 by pyarrow",
    "plain Ray, S3 by s3fs",
)
OURS_LOCAL, OURS, OURS_FAR = "ours, local folder", "ours, S3", "ours, S3 at 100 ms"
BACKGROUND, BACKGROUND_FAR = "ours, S3, in the background", "ours, S3 at 100 ms, in the background"
RESUMED, NEW = "a resume", "a new search"
_IN_BACKGROUND = {"durable": True, "client": "pyarrow", "options": {"background_uploads": True}}
#: Plain Ray on S3 runs these once, since no spread would hide the difference.
_ONCE_ON_PLAIN_S3 = ("many trials", "frequent checkpoints", "slow link")
CONTENDERS = {
    FLOOR: {"durable": False},
    OURS_LOCAL: {"durable": True},
    OURS: {"durable": True, "client": "pyarrow"},
    OURS_FAR: {"durable": True, "client": "pyarrow", "latency": FAR},
    BACKGROUND: _IN_BACKGROUND,
    BACKGROUND_FAR: {**_IN_BACKGROUND, "latency": FAR},
    PYARROW: {"durable": False, "client": "pyarrow"},
    S3FS: {"durable": False, "client": "s3fs"},
}


def stolen_share(since):
    """Of this virtual machine's time, what its host gave to others. It stretches any figure."""
    now = psutil.cpu_times()
    return (getattr(now, "steal", 0) - getattr(since, "steal", 0)) / (sum(now) - sum(since))


@dataclass
class Bench:
    address: str
    minio: Server
    proxy: Proxy
    contenders: list
    scratch: str
    #: By work, then by contender: one dict of figures for each repeat.
    samples: dict = field(default_factory=lambda: defaultdict(lambda: defaultdict(list)))
    _killed: dict = field(default_factory=dict)

    def fit(self, work, contenders=tuple(CONTENDERS), then_open=False, **options):
        chosen = deque(name for name in contenders if name in self.contenders)
        # Each repeat starts with another contender, so that none always follows the same one.
        chosen.rotate(-len(self.samples[work][chosen[0]]) if chosen else 0)
        for name in chosen:
            if name in (PYARROW, S3FS) and work in _ONCE_ON_PLAIN_S3 and self.samples[work][name]:
                continue
            with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as gate:
                job = {"work": work, "gate": gate, **CONTENDERS[name], **options}
                bucket = self.minio.new_bucket() if "client" in job else None
                job["path"] = bucket.name if bucket else folder
                sample = self._run("workloads", work, name, job)
                place = bucket.uri("exp") if bucket else f"{folder}/exp"
                sample["final_bytes"] = self._check_stored(place, work, job["durable"])
                if job["durable"]:
                    capture = tune_durable.open_experiment(place).figures["capture"]
                    sample["capture_seconds"] = capture.seconds
                if then_open and name in (OURS, PYARROW, S3FS):
                    self._run("workloads", "opening", name, {**job, "open": "analysis"})
                if then_open and name in (OURS, PYARROW):
                    self._run("workloads", "restoring", name, {**job, "open": "tuner"})
                if bucket:
                    self._open(bucket.uri()).delete_folder("exp")

    def resume(self, trials):
        """Each resume is of the same killed search, and begins by undoing the one before."""
        work = f"resuming {trials:,} trials"
        if trials not in self._killed:
            self._killed[trials] = self._run_until_killed(trials)
        job, journal = self._killed[trials]
        store = self._open(Bucket(self.minio, job["path"]).uri("exp"))
        added = [e.path for e in store.list("", True) if not e.is_folder and e.path not in journal]
        store.delete(added)
        for path, data in journal.items():
            if data is not None:
                store.put(path, data)
        job = {**job, "until_killed": False, "latency": FAR}
        assert self._run("resuming", work, RESUMED, job)["trials_loaded"] > trials - UNFINISHED
        self._run("resuming", work, NEW, {**job, "path": self.minio.new_bucket().name})

    def _run_until_killed(self, trials):
        """Its job, and the files that it left: with their bytes, if a resume may delete them."""
        gate = Path(tempfile.mkdtemp(dir=self.scratch))
        (gate / "actors").mkdir()
        (gate / KILL_AHEAD).touch()
        job = {"trials": trials, "gate": str(gate), "path": self.minio.new_bucket().name}
        self._run("resuming", "until killed", trials, {**job, "until_killed": True, "latency": 0})
        (gate / KILL_AHEAD).unlink()
        store = self._open(Bucket(self.minio, job["path"]).uri("exp"))
        paths = [entry.path for entry in store.list("", True) if not entry.is_folder]
        return job, {p: store.get(p) if p.startswith(JOURNAL) else None for p in paths}

    def warm_up(self, work):
        """Keeps the first contender from paying for cold caches."""
        with tempfile.TemporaryDirectory() as folder:
            self._run(
                "workloads", "warm-up", FLOOR, {"work": work, "path": folder, "durable": False}
            )

    def scale(self):
        self._run("scale", "histories", OURS_LOCAL, {"work": "histories"})
        bucket = self.minio.new_bucket()
        for name in FLOOR, OURS_LOCAL:
            with tempfile.TemporaryDirectory() as folder:
                self._run(
                    "scale", "trials", name, {"work": "trials", "path": folder, **CONTENDERS[name]}
                )
                for file in Path(folder).glob("exp/_tune_durable/journal/*"):
                    self._open(bucket.uri()).upload(file, file.relative_to(folder).as_posix())
        for name, bare in ("fetch and parse", True), (OURS, False):
            job = {"work": "opening", "path": bucket.name, "bare": bare}
            self._run("scale", "opening 10,000 trials", name, job)

    def growth(self):
        pairs = growth.measure() | self._run("traffic", "traffic", OURS_LOCAL, {})["pairs"]
        for name, pair in pairs.items():
            self.samples["growth"][name].append(pair)

    def _run(self, module, work, name, job):
        self.proxy.latency = job.get("latency", NEAR)
        self.proxy.uplink = job.get("uplink")
        self.proxy.requests, self.proxy.arrivals, self.proxy.bytes_sent = [], [], 0
        job = {**job, "address": self.address, "port": self.proxy.port}
        command = [sys.executable, "-m", f"benchmarks.{module}", json.dumps(job)]
        before = psutil.cpu_times()
        done = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{work}, {name} failed:\n{done.stderr[-4000:]}")
        sample = json.loads(done.stdout.splitlines()[-1])
        sample |= {"requests": len(self.proxy.requests), "bytes_sent": self.proxy.bytes_sent}
        for figure, span in sample.pop("spans", {}).items():
            sample[figure] = self.proxy.round_trips(*span)
        sample["stolen_share"] = stolen_share(before)
        self.samples[work][name].append(sample)
        print(f"{work}: {name}: {sample}", file=sys.stderr, flush=True)
        return sample

    @staticmethod
    def _open(place):
        return locate(place).open()

    def _check_stored(self, place, work, durable):
        """Checks that `fit()` has left nothing undone, and returns the size of Tune's files."""
        files = [e for e in self._open(place).list("", recursive=True) if not e.is_folder]
        checkpoints = {e.path.rpartition("/")[0] for e in files if e.name == "part_0"}
        trials = {"frequent checkpoints": 16, "slow link": 2, "large results": 1}.get(work, 0)
        assert len(checkpoints) == 2 * trials
        if durable:
            verify = [sys.executable, "-m", "tune_durable", "verify", place]
            subprocess.run(verify, check=True, stdout=sys.stderr)
        return sum(e.size for e in files if not e.path.startswith("_tune_durable"))
