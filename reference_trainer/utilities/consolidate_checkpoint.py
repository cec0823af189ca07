"""`python -m reference_trainer.utilities.consolidate_checkpoint`: turns a sharded checkpoint into a single file."""

import argparse
from collections.abc import Sequence

from reference_trainer._base import paths
from reference_trainer._base.errors import CheckpointError, MisconfigurationException
from reference_trainer._base.paths import PathLike
from reference_trainer._checkpoint_io.files import read_checkpoint, write_checkpoint


def consolidate_checkpoint(folder: PathLike, output_file: PathLike, weights_only: bool | None = None) -> None:
    """Write the checkpoint at `folder` as one ordinary file, which must not exist yet. All of it is held in memory."""
    source = paths.location(folder, "folder")
    target = paths.location(output_file, "output_file")
    if paths.is_file(source):
        raise CheckpointError(f"{source} is a single file already.")
    if paths.exists(target):
        raise FileExistsError(f"{target} exists already. Remove it, or choose another name.")
    write_checkpoint(read_checkpoint(source, weights_only=weights_only), target)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m reference_trainer.utilities.consolidate_checkpoint",
        description="Turn a sharded checkpoint into one ordinary file, which Lightning opens too.",
    )
    parser.add_argument("checkpoint_folder", help="a path or a URL")
    parser.add_argument("--output-file", "--output_file", help="by default, the folder's name plus .consolidated")
    parser.add_argument("--trust", action="store_true", help="load it although it could run code: `weights_only=False`")
    given = parser.parse_args(arguments)
    target = given.output_file or f"{given.checkpoint_folder.rstrip('/')}.consolidated"
    try:
        consolidate_checkpoint(given.checkpoint_folder, target, weights_only=False if given.trust else None)
    except (CheckpointError, MisconfigurationException, OSError) as error:
        parser.exit(1, f"{str(error).replace('`weights_only=False`', '--trust')}\n")
    print(f"Wrote {target}")


if __name__ == "__main__":
    main()
