import os

# Before any of them is imported, here or in a child process.
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
    WANDB_SILENT="true",
    WANDB_X_DISABLE_MACHINE_INFO="true",  # Its system monitor can ask a cloud's metadata server.
    WANDB_X_DISABLE_META="true",
    WANDB_X_DISABLE_STATS="true",
    LIGHTNING_DISABLE_VERSION_CHECK="1",
    LITDATA_DISABLE_VERSION_CHECK="1",
    RAY_USAGE_STATS_ENABLED="0",
    DO_NOT_TRACK="1",
    AWS_EC2_METADATA_DISABLED="true",
    OMP_NUM_THREADS="1",
    MPLBACKEND="Agg",
)
