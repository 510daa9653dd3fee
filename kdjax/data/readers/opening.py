"""Opens a data source as shards of records."""

from pathlib import Path

from kdjax.config.fields import OBJECT
from kdjax.config.schema import DataConfig
from kdjax.data.readers import huggingface, layouts, limits, version2
from kdjax.data.readers.delimited import DelimitedShard
from kdjax.data.readers.json_files import JsonShard
from kdjax.data.readers.shards import RecordSource, Shard
from kdjax.data.readers.text_files import PlainTextShard
from kdjax.errors import KdjaxError


def open_records(config: DataConfig, given: object = None) -> RecordSource:
    """Lists the shards of a source. Only a dataset on the Hub is fetched before they are read.

    Args:
        config: the `data` section. Its `source`, `encoding` and `run_version` are used.
        given: `Given.arrays`, which is a RecordSource if a table or dataset came from Python.

    Returns:
        The shards, each with its split, in a fixed order.
    """
    if config.source.startswith(OBJECT):
        if not isinstance(given, RecordSource):
            raise KdjaxError(
                f"data.source={config.source} stands for data from Python; pass a Dataset, a "
                "DatasetDict or a data frame to kdjax.distill as `data`"
            )
        return given
    if config.source.startswith(huggingface.HUB_PREFIX):
        return huggingface.load_hub_dataset(config.source)
    path = Path(config.source)
    if not path.is_dir():
        return RecordSource((_open_file(path, "train", config),))
    if huggingface.is_saved_dataset(path):
        return huggingface.load_saved_dataset(path)
    splits = version2.list_split_files(path) if config.run_version < 3 else {}
    skipped: list[str] = []
    if not splits:
        splits, skipped = layouts.select_split_files(path)
    shards = tuple(_open_file(file, split, config) for file, split in splits.items())
    return RecordSource(shards, has_named_splits=True, skipped=tuple(skipped))


def _open_file(path: Path, split: str, config: DataConfig) -> Shard:
    file_format = layouts.get_format(path)
    if file_format is None:
        raise KdjaxError(
            f"cannot read records from {path}; name a {', '.join(layouts.SUFFIXES)} file, a "
            "directory of them that are named by split, or hf:ORG/NAME"
        )
    limits.check_file(path)
    is_old_run = config.run_version < 3
    size_limit = (
        version2.SIZE_LIMIT if is_old_run else limits.compute_size_limit(path.stat().st_size)
    )
    if file_format == ".parquet":
        from kdjax.data.readers.arrow import ParquetShard  # slow to import

        return ParquetShard(
            origin=str(path),
            split=split,
            directory=path.parent,
            path=path,
            size_limit=size_limit,
            decodes_features=not is_old_run,
        )
    delimited_type = version2.Version2DelimitedShard if is_old_run else DelimitedShard
    shard_types = {".txt": PlainTextShard, ".json": JsonShard, ".jsonl": JsonShard}
    return shard_types.get(file_format, delimited_type)(
        origin=str(path),
        split=split,
        directory=path.parent,
        path=path,
        size_limit=size_limit,
        encoding=config.encoding,
    )
