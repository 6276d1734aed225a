"""Keeps Ray Data off nodes that have vanished. Ray would wait for them for a minute."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray.data import DataContext
from ray.data._internal.datasource_v2.formats.parquet.footer_file_indexer import (
    FooterFileIndexer,
    PartitionPredicatePruner,
)
from ray.data._internal.datasource_v2.formats.parquet.footer_reader import FooterReaderActor
from ray.data._internal.logical.operators import ListFiles

from raywatch._ray import NODE_ID_LABEL
from raywatch.supervisor.selectors import narrow


def avoid_nodes(dag: Any, context: DataContext, nodes: tuple[str, ...]) -> Any:
    """Changes `context`, and returns the plan to run with it."""
    if not nodes:
        return dag
    options = context.execution_options
    options.label_selector = narrow(tuple((options.label_selector or {}).items()), nodes)

    def place(op: Any) -> Any:
        if isinstance(op, ListFiles) and type(op.file_indexer) is FooterFileIndexer:
            return replace(op, file_indexer=_LocalIndexer(op.file_indexer))
        return op

    return dag._apply_transform(place)


class _LocalIndexer(FooterFileIndexer):
    """Starts the actors that read Parquet footers on its own node. Ray would spread them over all nodes."""

    def __init__(self, original: FooterFileIndexer) -> None:
        self.__dict__ = dict(vars(original))
        self._readers, self._num_actors = original._num_actors, 0

    def _process_file_infos(self, file_infos: Any, **settings: Any) -> Iterator[Any]:
        here = {NODE_ID_LABEL: ray.get_runtime_context().get_node_id()}
        shuffle = settings["shuffle_config"]
        chunk_bytes = self._small_shuffle_chunk_size if shuffle and shuffle.small_chunks_shuffle else 0
        pruners = (each for each in settings["pruners"] or () if isinstance(each, PartitionPredicatePruner))
        start = partial(
            FooterReaderActor.options(num_cpus=0, label_selector=here).remote,
            settings["filesystem"],
            self._io_concurrency,
            settings["predicate"],
            settings["projected_columns"],
            max(self._coalesce_bytes, chunk_bytes),
            excluded_read_unit_ids=settings["excluded_read_unit_ids"],
            partitioning=self._partitioning,
            partition_pruner=next(pruners, None),
            logical_schema=self._logical_schema,
        )
        self._actors = [start() for _ in range(self._readers)]
        return super()._process_file_infos(file_infos, **settings)

    def _read_footers(self, actors: list[Any], *arguments: Any, **keywords: Any) -> Iterator[Any]:
        actors += self._actors  # The caller ends those in its list.
        return super()._read_footers(actors, *arguments, **keywords)
