"""Whatever happens to staged files, their edits rebuild them, and the view follows."""

import os

from hypothesis import given, settings
from hypothesis import strategies as st

from tune_durable.journal.moment import Edit, merge_edits
from tune_durable.storage.local import LocalStore
from tune_durable.transfer.staging import MOST_REWRITTEN_BYTES, Staging
from tune_durable.transfer.view import ALWAYS_REFRESHED_BYTES, View

NAMES = ["t/result.json", "t/params.json", "t/deep/custom.bin", "pbt_global.txt"]
ACTIONS = st.tuples(
    st.sampled_from(["append", "rewrite", "cut", "capture"]),
    st.sampled_from(NAMES),
    st.binary(max_size=9),
)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.lists(ACTIONS, max_size=25))
def test_edits_rebuild_the_staged_files(tmp_path_factory, actions):
    root = tmp_path_factory.mktemp("staging")
    staging, journal = Staging(root), {}
    staging.add_trial("t")
    (root / "t/deep").mkdir(parents=True)
    for tick, (action, name, data) in enumerate(actions):
        if action == "capture":
            merge_edits(journal, staging.changes(["t"]))
        elif action == "cut":
            staging.cut_logs("t", {"result.json": len(data)})
        else:
            with (root / name).open(
                "wb" if action == "rewrite" and name != NAMES[0] else "ab"
            ) as file:
                file.write(data)
            os.utime(root / name, ns=(tick, tick))  # A test outruns the filesystem's clock.
    merge_edits(journal, staging.changes())
    files = {p.relative_to(root).as_posix(): p.read_bytes() for p in root.rglob("*") if p.is_file()}
    assert journal == {path: Edit(0, data) for path, data in files.items()}


def test_only_the_appended_bytes_are_an_edit(tmp_path):
    staging = Staging(tmp_path)
    staging.restore({"t/result.json": b"1\n", "t/custom.log": bytes(2 << 20)})
    staging.add_trial("t")
    assert staging.changes() == {}
    for name in "result.json", "custom.log":
        with (tmp_path / "t" / name).open("ab") as file:
            file.write(b"2\n")
    assert staging.changes() == {"t/result.json": (2, b"2\n"), "t/custom.log": (2 << 20, b"2\n")}


def test_a_file_is_bulky_for_being_rewritten_not_for_growing(tmp_path):
    staging, third = Staging(tmp_path), MOST_REWRITTEN_BYTES // 3 + 1
    staging.restore({"t/restored.log": bytes(4 * third)})
    staging.add_trial("t")
    journaled, bulky = [], []
    for turn in range(4):
        for name, mode in ("model", "wb"), ("grown.log", "ab"), ("restored.log", "ab"):
            with (tmp_path / "t" / name).open(mode) as file:
                file.write(bytes([turn]) * third)
            os.utime(tmp_path / "t" / name, ns=(turn, turn))
        journaled.append(set(staging.changes()))
        bulky.append(set(staging.take_bulky()))

    logs = {"t/grown.log", "t/restored.log"}
    assert journaled == [{*logs, "t/model"}] * 2 + [logs] * 2
    assert bulky == [set()] * 2 + [{"t/model"}] * 2
    assert (staging.changes(), staging.take_bulky()) == ({}, {})


def test_a_large_log_is_sent_when_it_has_doubled_and_when_its_trial_ends(tmp_path):
    store, size = LocalStore(tmp_path / "stored"), 0
    view, sent = View(tmp_path / "copy", store, lambda: None), []
    for _ in range(11):
        view.apply({"t/result.json": Edit(size, bytes(ALWAYS_REFRESHED_BYTES))}, dict)
        size += ALWAYS_REFRESHED_BYTES
        view.publish(periodic=True)
        sent.append(len(store.get("t/result.json")) // ALWAYS_REFRESHED_BYTES)
    assert sent == [1, 2, 2, 4, 4, 4, 4, 8, 8, 8, 8]
    view.end_trials(["t"])
    view.publish()
    assert len(store.get("t/result.json")) == size
    assert not list((tmp_path / "copy/t").iterdir())
