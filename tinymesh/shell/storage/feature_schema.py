"""The stored keys of a model's `FeatureSpec`."""

import operator
from types import SimpleNamespace
from typing import Any

import numpy as np
from attrs import asdict, evolve, fields_dict
from toolz import dissoc, identity

from tinymesh.fold.baselines.anchor import Anchor, SeasonalMedian
from tinymesh.fold.baselines.time_of_day import TimeOfDayNeighbors
from tinymesh.fold.baselines.timetable import Timetable
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.config.arms import FAMILIES
from tinymesh.fold.config.schema import TICKS_PER_SECOND, EventColumns, ParseOptions, QueryColumns, Schema
from tinymesh.fold.distributions.link_function import LinkFunction
from tinymesh.fold.features.feature_spec import FeatureSpec
from tinymesh.fold.features.scalers import RobustScaler
from tinymesh.fold.index.columns import Names
from tinymesh.fold.index.reachability import Reach
from tinymesh.fold.index.routes import Routes
from tinymesh.fold.readers import get_reader_type
from tinymesh.fold.relations import Relation
from tinymesh.fold.targets import (
    ActorGap,
    ArrivalTime,
    Class,
    Count,
    Duration,
    Gap,
    LabelDefinition,
    Mean,
    NextNode,
    Value,
    Wait,
)
from tinymesh.shell.storage.codecs import (
    BOOLEAN,
    COUNT,
    FINITE_FLOAT,
    FLOAT,
    FLOAT_MATRIX,
    FLOAT_VECTOR,
    FRACTION,
    ID,
    IDS,
    INTEGER_VECTOR,
    POSITIVE_FLOAT,
    STRING,
    STRINGS,
    Codec,
    Tensors,
    declare_array,
    declare_choice,
    declare_converted,
    declare_integer,
    declare_mapping,
    declare_optional,
    declare_record,
    declare_scalar_or_tuple,
    declare_tuple,
    store_as,
)

MAX_CANDIDATES = 16

OPTIONAL_STRING = declare_optional(STRING)
COLUMN_NAMES = declare_scalar_or_tuple(STRING)
DATE_ORDER = declare_choice([None, "dmy", "mdy", "ymd"])
DECIMAL_MARK = declare_choice([None, ".", ","])
NOT_LITERAL = store_as("literal", declare_converted(BOOLEAN, operator.not_, operator.not_), if_absent=True)
"""The parse options that release 0.1.0 lacked share one key, which holds their negation."""

PARSE_OPTIONS = declare_record(ParseOptions)(
    timezone=store_as("timezone", STRING),
    unit=store_as("unit", declare_choice([None, *TICKS_PER_SECOND])),
    date_order=store_as("date_order", DATE_ORDER),
    decimal=store_as("decimal", DECIMAL_MARK),
    repeated_hour=store_as("repeated_hour", declare_choice([None, "earlier", "later", "in_order"])),
    detected_date_order=store_as("seen_date_order", DATE_ORDER),
    detected_decimal=store_as("seen_decimal", DECIMAL_MARK),
    detected_numbering=store_as("seen_numbering", declare_choice([None, "epoch", "counter", "digits"])),
    infer_numeric_times=NOT_LITERAL,
    parse_null_actors=NOT_LITERAL,
    merge_duplicates=NOT_LITERAL,
    detect_series_dates=NOT_LITERAL,
    encoding=store_as("encoding", STRING, omit_if="utf-8"),
)
EVENT_COLUMNS = declare_record(EventColumns)(
    time=store_as("time", COLUMN_NAMES),
    node=store_as("node", COLUMN_NAMES),
    actor=store_as("actor", OPTIONAL_STRING),
    categories=store_as("categories", STRINGS),
    values=store_as("values", STRINGS),
    episode=store_as("episode", OPTIONAL_STRING),
    known_at=store_as("known_at", declare_optional(COLUMN_NAMES)),
)
QUERY_COLUMNS = declare_record(QueryColumns)(
    cutoff=store_as("cutoff", COLUMN_NAMES),
    node=store_as("node", COLUMN_NAMES),
    known=store_as("known", STRINGS),
    actor=store_as("actor", OPTIONAL_STRING),
    episode=store_as("episode", OPTIONAL_STRING),
)
DATA_SCHEMA_KEYS = declare_record(Schema)(
    reader=store_as("reader", STRING),
    ticks_per_second=store_as("rate", declare_choice(TICKS_PER_SECOND.values())),
    series_time=store_as("series_time", STRINGS),
    parse_options=store_as("spelling", PARSE_OPTIONS),
    events=store_as("events", declare_optional(EVENT_COLUMNS)),
    queries=store_as("queries", declare_optional(QUERY_COLUMNS)),
)


def set_time_axis(schema: Schema) -> Schema:
    """Set the time axis, which format 2 implies by the name of the source."""
    return evolve(schema, time_axis="steps" if schema.reader == "series" else "timestamps")


DATA_SCHEMA = declare_converted(DATA_SCHEMA_KEYS, identity, set_time_axis)

VOCABULARY = declare_record(Names)(
    nodes=store_as("nodes", IDS),
    actors=store_as("actors", IDS),
    categories=store_as("categories", declare_tuple(STRINGS)),
    episodes=store_as("episodes", declare_tuple(declare_optional(ID))),
)
SCALER = declare_record(RobustScaler)(
    has_missing=store_as("has_gaps", BOOLEAN),
    center=store_as("center", FLOAT_VECTOR),
    scale=store_as("spread", FLOAT_VECTOR),
)
# Format 1 has no cross-validation folds, so its tables are vectors.
MEDIAN_TABLE = declare_array(np.floating, 1, 2)
SEASONAL_MEDIAN = declare_record(SeasonalMedian)(
    bin_hours=store_as("bin_hours", declare_integer(1, 168)),
    support=store_as("support", COUNT),
    cells=store_as("cells", INTEGER_VECTOR),
    by_cell=store_as("by_cell", MEDIAN_TABLE),
    by_node=store_as("by_node", MEDIAN_TABLE),
    by_category=store_as("by_category", MEDIAN_TABLE),
    cv_fold_ends=store_as("ends", INTEGER_VECTOR),
)
ANCHOR = declare_record(Anchor)(
    persistence_weight=store_as("carry", FRACTION),
    seasonal_median=store_as("temporal", SEASONAL_MEDIAN),
    plan_weight=store_as("plan_weight", FLOAT_VECTOR),
)
LINK_FUNCTION = declare_record(LinkFunction)(
    offset=store_as("offset", declare_optional(FINITE_FLOAT)),
    center=store_as("center", FINITE_FLOAT),
    scale=store_as("spread", POSITIVE_FLOAT),
    output_scale=store_as("step", POSITIVE_FLOAT),
)
RELATION = declare_record(Relation)(
    nodes=store_as("nodes", IDS),
    source=store_as("source", INTEGER_VECTOR),
    target=store_as("target", INTEGER_VECTOR),
    weight=store_as("weight", FLOAT_VECTOR),
)
REACH = declare_record(Reach)(
    max_age=store_as("max_age", declare_integer(1)),
    candidates=store_as("candidates", declare_integer(1, MAX_CANDIDATES)),
    names=store_as("names", VOCABULARY),
    source=store_as("source", INTEGER_VECTOR),
    category=store_as("category", INTEGER_VECTOR),
    target=store_as("target", INTEGER_VECTOR),
    chance=store_as("chance", FLOAT_VECTOR),
    travel=store_as("travel", FLOAT_VECTOR),
    spread=store_as("spread", FLOAT_VECTOR),
    leave=store_as("leave", FLOAT_VECTOR),
)
TIME_OF_DAY = declare_record(TimeOfDayNeighbors)(
    open_intervals=store_as("open_for", declare_optional(FLOAT_MATRIX)),
    days=store_as("days", INTEGER_VECTOR),
    keys=store_as("keys", INTEGER_VECTOR),
    labels=store_as("target", FLOAT_VECTOR),
)
TIMETABLE = declare_record(Timetable)(
    actors=store_as("actors", IDS),
    time=store_as("time", FLOAT_VECTOR),
    node=store_as("node", INTEGER_VECTOR),
    actor=store_as("actor", INTEGER_VECTOR),
)
ROUTES = declare_record(Routes)(
    category_count=store_as("categories", COUNT),
    typical_hop_seconds=store_as("typical", POSITIVE_FLOAT),
    hops=store_as("hops", INTEGER_VECTOR),
    median_seconds=store_as("usual", FLOAT_MATRIX),
    cv_fold_ends=store_as("ends", FLOAT_VECTOR),
    locations=store_as("places", INTEGER_VECTOR),
    default_category=store_as("home", INTEGER_VECTOR),
    is_stop=store_as("stops", declare_array(np.bool_, 1)),
    legs=store_as("legs", INTEGER_VECTOR),
    last_hop=store_as("hop", INTEGER_VECTOR),
    parent_leg=store_as("before", INTEGER_VECTOR),
    depth=store_as("depth", INTEGER_VECTOR),
)

MAX_GAP = store_as("max_gap", POSITIVE_FLOAT)
CLASS_NAMES = store_as("labels", STRINGS)
NODE_COUNT = store_as("nodes", COUNT)
LABEL_DEFINITION_CODECS = frozendict(
    {
        "gap": declare_record(Gap)(max_gap=MAX_GAP),
        "value": declare_record(Value)(max_gap=MAX_GAP),
        "mean": declare_record(Mean)(max_gap=MAX_GAP),
        "duration": declare_record(Duration)(max_gap=MAX_GAP),
        "count": declare_record(Count)(max_gap=MAX_GAP),
        "class": declare_record(Class)(max_gap=MAX_GAP, labels=CLASS_NAMES),
        "wait": declare_record(Wait)(max_gap=MAX_GAP, every=store_as("every", POSITIVE_FLOAT)),
        "arrival": declare_record(ArrivalTime)(
            max_gap=MAX_GAP, ahead=store_as("ahead", declare_tuple(COUNT)), fitted_routes=store_as("learned", ROUTES)
        ),
        "node": declare_record(NextNode)(max_gap=MAX_GAP, nodes=NODE_COUNT, labels=CLASS_NAMES),
        "actor-gap": declare_record(ActorGap)(max_gap=MAX_GAP, nodes=NODE_COUNT),
    }
)


def encode_label_definition(definition: LabelDefinition, path: str, tensors: Tensors) -> dict[str, Any]:
    """Return the stored name of `definition`, followed by its keys."""
    return {"name": definition.name, **LABEL_DEFINITION_CODECS[definition.name].encode(definition, path, tensors)}


def decode_label_definition(document: dict[str, Any], tensors: Tensors) -> Any:
    """Invert `encode_label_definition`."""
    name = declare_choice(LABEL_DEFINITION_CODECS).decode(document["name"], tensors)
    return LABEL_DEFINITION_CODECS[name].decode(dissoc(document, "name"), tensors)


LABEL_DEFINITION = Codec(encode_label_definition, decode_label_definition)
FAMILY = declare_converted(declare_choice(FAMILIES), lambda family: family.name, FAMILIES.__getitem__)
FLAT_FEATURE_SPEC = declare_record(SimpleNamespace)(
    time_scale=store_as("pace", POSITIVE_FLOAT),
    one_hot_names=store_as("flag_names", STRINGS),
    has_plan=store_as("planned", BOOLEAN),
    time_resolution=store_as("grain", declare_integer(1)),
    max_node_age=store_as("longest_age", FLOAT),
    max_idle_time=store_as("longest_silence", FLOAT),
    event_grid=store_as("event_grid", declare_optional(POSITIVE_FLOAT), omit_if=None),
    hop_time_scale=store_as("hop_pace", declare_optional(FLOAT)),
    family=store_as("family", FAMILY),
    schema=store_as("schema", DATA_SCHEMA),
    label_definition=store_as("quantity", LABEL_DEFINITION),
    vocabulary=store_as("known", VOCABULARY),
    anchor=store_as("anchor", ANCHOR),
    link_function=store_as("link", LINK_FUNCTION),
    value_scaler=store_as("value_scale", SCALER),
    covariate_scaler=store_as("known_scale", SCALER),
    one_hot=store_as("flags", declare_array(np.bool_, 2)),
    node_embedding_rows=store_as("embedded", INTEGER_VECTOR),
    category_embedding_rows=store_as("embedded_categories", INTEGER_VECTOR),
    relation=store_as("relation", declare_optional(RELATION)),
    reach=store_as("reach", declare_optional(REACH)),
    time_of_day=store_as("time_of_day", declare_optional(TIME_OF_DAY)),
    timetable=store_as("timetable", declare_optional(TIMETABLE)),
    timetable_expires=store_as("timetable_expires", BOOLEAN, if_absent=False, omit_if=False),
    hop_scaler=store_as("hop_scale", declare_optional(SCALER)),
    feature_names=store_as("inputs", declare_mapping(STRINGS)),
    column_names=store_as("columns", declare_mapping(STRINGS)),
)
READER_FIELDS = ("family", "relation", "reach", "time_of_day")
"""The fields of every context reader, which are stored among those of the spec. A reader's unused ones are null."""


def flatten_feature_spec(spec: FeatureSpec) -> SimpleNamespace:
    """Return the fields of `spec` together with those of its context reader."""
    reader_fields = dict.fromkeys(READER_FIELDS) | asdict(spec.context_reader, recurse=False)
    return SimpleNamespace(**asdict(spec, recurse=False), **reader_fields, event_grid=spec.distribution.event_grid)


def nest_feature_spec(flat_spec: SimpleNamespace) -> FeatureSpec:
    """Invert `flatten_feature_spec`."""
    fields = vars(flat_spec)
    reader_type = get_reader_type(flat_spec.family, flat_spec.label_definition.subject)
    reader_fields = {name: fields[name] for name in READER_FIELDS if fields.get(name) is not None}
    if reader_fields.keys() != fields_dict(reader_type).keys():
        raise InputError(f"expected the parts {list(fields_dict(reader_type))}, got {list(reader_fields)}")
    definition = flat_spec.label_definition
    grid = fields.get("event_grid")
    return FeatureSpec(
        context_reader=reader_type(**reader_fields),
        distribution=definition.distribution if grid is None else definition.create_censored_distribution(grid),
        **dissoc(fields, *READER_FIELDS, "event_grid"),
    )


FEATURE_SPEC = declare_converted(FLAT_FEATURE_SPEC, flatten_feature_spec, nest_feature_spec)
