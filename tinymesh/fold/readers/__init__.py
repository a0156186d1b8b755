"""The implementations of `ContextReader`."""

from tinymesh.fold.config.arms import Family
from tinymesh.fold.features.context_reader import ContextReader
from tinymesh.fold.readers.actors import CandidateActors, NamedActor
from tinymesh.fold.readers.neighbor_messages import NeighborMessages
from tinymesh.fold.targets.subjects import Subject

__all__ = ["CandidateActors", "NamedActor", "NeighborMessages", "get_reader_type"]

READER_TYPES: frozendict[str, type[ContextReader]] = frozendict(
    (reader.name, reader) for reader in (NeighborMessages, CandidateActors, NamedActor)
)


def get_reader_type(family: Family, subject: Subject) -> type[ContextReader]:
    """Return the reader that arms of `family` use for queries about `subject`."""
    return READER_TYPES[subject.readers[family.name]]
