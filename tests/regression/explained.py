"""Ray's tests that assert a fault that we remove, or a private detail that we replace."""

from typing import NamedTuple


class Difference(NamedTuple):
    #: A pattern that the failure must match, so that the reason excuses no other failure.
    sign: str
    reason: str


_CHECKPOINTING = "test_controller_checkpointing_integration.py"
_RESUME = "test_controller_resume_integration.py"

#: A name without parameters stands for all of them.
EXPLAINED = {
    f"{_CHECKPOINTING}::test_checkpoint_num_to_keep": Difference(
        r"assert 3 == 2",
        "It expects a checkpoint outside the experiment to be deleted, and at once. We delete "
        "only inside it, and only after the commit that releases the checkpoint.",
    ),
    f"{_CHECKPOINTING}::test_checkpoint_auto_period": Difference(
        r"\._checkpoint_period",
        "It slows `save_to_dir` and reads the manager's private period. A commit does not call "
        "that method, and is paced by the cost of its own capture.",
    ),
    f"{_CHECKPOINTING}::test_checkpoint_force_with_num_to_keep": Difference(
        r"test_checkpoint_force_with_num_to_keep\.<locals>\.<genexpr>",
        "It expects the full syncs that `num_to_keep` forces, and their warning. Deletes are "
        "deferred, so none is needed.",
    ),
    f"{_CHECKPOINTING}::test_checkpoint_sync_up_timeout": Difference(
        r"test_checkpoint_sync_up_timeout\.<locals>\.<genexpr>",
        "It makes Ray's private `_upload_to_fs_path` hang and expects a timeout in the log. The "
        "journal does not use that function, so the save succeeds.",
    ),
    f"{_CHECKPOINTING}::test_checkpoint_sync_up_error": Difference(
        r"test_checkpoint_sync_up_error\.<locals>\.<genexpr>",
        "It makes the same private function raise and expects the error in the log. The save "
        "succeeds here too.",
    ),
    f"{_RESUME}::test_controller_restore_checkpoint_overwrite": Difference(
        r"0 = <function \S+count_checkpoints",
        "It counts state files in the driver's private staging folder. We write them to storage "
        "alone, still one for each session.",
    ),
    "test_tuner_restore.py::test_tuner_restore_from_cloud_manual_path": Difference(
        r"_durable\d+\.json' != 'experiment_state",
        "It expects a new state file when a finished experiment is restored. Nothing has changed "
        "then, so we write no state again.",
    ),
    "test_tuner_restore.py::test_tuner_restore_from_moved_experiment_path": Difference(
        r"'checkpoint_000003' != 'checkpoint_000001'",
        "It expects the checkpoints after a failure to be numbered 1 and 2. We skip two numbers "
        "that the failed worker may have been uploading, so they are 3 and 4.",
    ),
    "test_tuner_restore.py::test_checkpoints_saved_after_resume": Difference(
        r"'checkpoint_000004' != 'checkpoint_000002'",
        "It expects checkpoints 1 to 4 to remain after a failure and a resume. With the two "
        "skipped numbers they are 1, 4, 5 and 6.",
    ),
}
