"""Which of Ray's tests run."""

SCRATCH_VARIABLE = "TUNE_DURABLE_REGRESSION_SCRATCH"
OUTCOMES_VARIABLE = "TUNE_DURABLE_REGRESSION_OUTCOMES"

#: From `python/ray/tune/tests`, quickest first.
FILES = (
    "test_result_grid.py",
    "test_api_checkpoint_integration.py",
    "execution/test_controller_checkpointing_integration.py",
    "execution/test_controller_resume_integration.py",
    "test_experiment_analysis.py",
    "test_syncer.py",
    "test_tuner_restore.py",
    "test_tune_restore.py",
    "test_trial_scheduler_pbt.py",
    "test_tuner.py",
)

NEVER_RUN = {
    "test_tune_restore.py::TuneExampleTest::testPBTKeras": "It downloads CIFAR-10.",
    "test_tune_restore.py::TuneExampleTest::testPyTorchMNIST": "It downloads MNIST.",
    "test_tune_restore.py::ResourceExhaustedTest::test_resource_exhausted_info": (
        "It downloads the Olivetti faces."
    ),
}
