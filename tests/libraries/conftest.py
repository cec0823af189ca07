import os

# Before any of them is imported, here or in a child process.
os.environ.update(
    MLFLOW_ALLOW_FILE_STORE="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
    WANDB_SILENT="true",
    LIGHTNING_DISABLE_VERSION_CHECK="1",
    DO_NOT_TRACK="1",
    AWS_EC2_METADATA_DISABLED="true",
    OMP_NUM_THREADS="1",
    MPLBACKEND="Agg",
)
