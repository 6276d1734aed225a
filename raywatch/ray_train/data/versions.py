"""Where Ray Data differs among the supported Rays. It is apart so that a run without datasets needs none of it."""

from typing import Any

from ray.data import DataContext
from ray.data._internal.logical import operators

from raywatch.ray_train.supported import RAY

if RAY >= (2, 60):
    from ray.data._internal.datasource_v2.formats.parquet.footer_file_indexer import FooterFileIndexer
    from ray.data._internal.datasource_v2.formats.parquet.footer_reader import FooterReaderActor
    from ray.data._internal.datasource_v2.interfaces.file_manifest import FileManifest
else:
    from ray.data._internal.datasource_v2.listing.file_manifest import FileManifest

    FooterFileIndexer, FooterReaderActor = type("Absent", (), {}), None  # No actors read Parquet footers.

if RAY >= (2, 61):
    from ray.data._internal.datasource_v2.formats.parquet.footer_file_indexer import PartitionPredicatePruner

NEWER_ORDERED_STEPS: tuple[type, ...] = (operators.ShuffleBatches,) if RAY >= (2, 61) else ()


def shuffles_on_disk(context: DataContext) -> bool:
    return RAY >= (2, 60) and context.use_disk_based_hash_shuffle


def listed_files(block: Any) -> tuple[Any, list[int | None]]:
    """The paths and sizes in an output of `ListFiles`."""
    files = FileManifest(block)
    return files.paths, files.known_file_sizes if RAY >= (2, 61) else files.file_sizes.tolist()


class FooterIndexer(FooterFileIndexer):
    """Calls `start_readers` just before Ray would start its `FooterReaderActor`s, with the arguments for one."""

    def start_readers(self, *arguments: Any, **keywords: Any) -> None:
        raise NotImplementedError

    if RAY >= (2, 61):

        def _process_file_infos(self, file_infos: Any, **settings: Any) -> Any:
            shuffle = settings["shuffle_config"]
            chunk_bytes = self._small_shuffle_chunk_size if shuffle and shuffle.small_chunks_shuffle else 0
            pruners = (each for each in settings["pruners"] or () if isinstance(each, PartitionPredicatePruner))
            self._start(
                settings,
                max(self._coalesce_bytes, chunk_bytes),
                partitioning=self._partitioning,
                partition_pruner=next(pruners, None),
                logical_schema=self._logical_schema,
            )
            return super()._process_file_infos(file_infos, **settings)

    else:

        def list_files(self, paths: Any, **settings: Any) -> Any:
            self._start(settings, self._coalesce_bytes)
            return super().list_files(paths, **settings)

    def _start(self, settings: dict[str, Any], coalesce_bytes: int, **keywords: Any) -> None:
        filesystem, predicate, columns, excluded = map(
            settings.get, ("filesystem", "predicate", "projected_columns", "excluded_read_unit_ids")
        )
        arguments = filesystem, self._io_concurrency, predicate, columns, coalesce_bytes
        self.start_readers(*arguments, excluded_read_unit_ids=excluded, **keywords)
