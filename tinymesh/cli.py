"""The command line: thin wrappers over the API. Expensive modules are imported when a command needs them."""

import argparse
import atexit
import gc
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, override

import tinymesh
lazy from tinymesh.fold.config.settings import parse_setting_name
lazy from tinymesh.shell.forecasts.formatting import format_number
lazy from tinymesh.shell.study.text_report import format_row_accounting

EXIT_USER_ERROR = 2
EXIT_INTERRUPTED = 130
TARGETS = {
    "gap": ("next_gap", {"edges"}),
    "value": ("next_value", {"edges"}),
    "wait": ("next_wait", {"edges", "every"}),
    "arrival": ("next_arrival", {"ahead"}),
    "node": ("next_node", set()),
    "actor-gap": ("next_gap", set()),
}
"""The task function of each `--target`, and the `TARGET_OPTIONS` that it accepts."""

TARGET_OPTIONS = ("edges", "every", "ahead")
PARSE_OPTIONS = ("date_order", "decimal", "repeated_hour", "encoding")
TIMETABLE_OPTIONS = ("time", "node", "actor", "timezone", "unit", *PARSE_OPTIONS)
EVENT_OPTIONS = (*TIMETABLE_OPTIONS, "category", "value", "episode", "known_at")
BOUNDARY_OPTIONS = ("validation_from", "test_from")


class SingleLineParser(argparse.ArgumentParser):
    """An argument parser that reports an error in one line, without the usage text."""

    @override
    def error(self, message: str) -> NoReturn:
        self.exit(EXIT_USER_ERROR, f"{self.prog}: {message} (see --help)\n")


def parse_list[T](item_type: Callable[[str], T], text: str) -> list[T]:
    """Parse the comma-separated `text`, converting each item with `item_type`."""
    try:
        return [item_type(item.strip()) for item in text.split(",") if item.strip()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected comma-separated {item_type.__name__}s, got {text!r}") from None


def parse_setting(text: str) -> tuple[str, str]:
    """Parse `NAME=VALUE`, such as `steps=100` or `widths=64,64`, into the name and the unparsed value."""
    if text.count("=") != 1:
        raise argparse.ArgumentTypeError(f"invalid setting value {text!r}: expected NAME=VALUE")
    name, value = text.split("=")
    return name.strip().replace("-", "_"), value.strip()


def add_training_options(parser: argparse.ArgumentParser) -> None:
    """Add the options of every command that trains a model."""
    add = parser.add_argument
    add("--quantiles", type=partial(parse_list, float), metavar="0.1,0.5,0.9", help="the quantile levels to forecast")
    add("--device", metavar="NAME", help="CPU (the default), CL, CUDA, NV, AMD or METAL")
    add(
        "--set",
        type=parse_setting,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        dest="settings",
        help="a model size or training budget, such as steps=2000, hidden=16 or actor_widths=128,64",
    )


def add_boundary_options(parser: argparse.ArgumentParser) -> None:
    """Add the `BOUNDARY_OPTIONS`."""
    add = parser.add_argument
    add("--validation-from", metavar="TIME", help="ISO 8601 with an offset, such as 2025-09-26T00:00-04:00")
    add("--test-from", metavar="TIME", help="the end of validation and the start of the test split")


def add_study_options(parser: argparse.ArgumentParser) -> None:
    """Add the options of studies and backtests."""
    add = parser.add_argument
    add("--out", type=Path, metavar="DIR", help="the output directory (default: a subdirectory of ./results)")
    add("--arms", type=partial(parse_list, str), metavar="A,B", help="run only these arms and their dependencies")
    add("--seeds", type=partial(parse_list, int), default=[0, 1, 2], metavar="0,1,2", help="the learned arms' seeds")
    add("--test", action="store_true", help="score the test split if the gate allows it; a backtest always does")
    add_training_options(parser)


def add_parse_options(parser: argparse.ArgumentParser) -> None:
    """Add the `PARSE_OPTIONS`, which resolve ambiguities in a file."""
    add = parser.add_argument
    add("--date-order", choices=("dmy", "mdy", "ymd"), help="the field order of a date such as 03/04/2025")
    add("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark, if it is ambiguous")
    add("--repeated-hour", choices=("earlier", "later", "in_order"), help="for local times repeated when DST ends")
    add("--encoding", metavar="NAME", help="of text files, such as cp1252 (default: utf-8, or a saved model's)")


def add_table_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that define a task on a table of events."""
    add = parser.add_argument
    add("file", nargs="+", help="CSV, TSV or Parquet with one row per event: files, a directory or a glob pattern")
    add("--time", required=True, action="append", metavar="COL", help="the event time; repeat for a date and a time")
    add("--node", action="append", metavar="COL", help="the node id; may be repeated, or omitted for a single node")
    add("--actor", metavar="COL", help="the id of the moving entity; enables learned edges and the actor arms")
    add("--category", action="append", metavar="COL", help="a label such as a route; may be repeated")
    add("--value", action="append", metavar="COL", help="a numeric column; may be repeated, and the first is forecast")
    add("--target", choices=TARGETS, help="what to forecast (default: gap, or value if --value is set)")
    add("--every", type=float, metavar="SECONDS", help="the interval between wait queries (default: 600)")
    add("--ahead", type=partial(parse_list, int), metavar="1,4,8", help="the horizons of arrival queries, in events")
    add("--timetable", metavar="FILE", help="a table of scheduled events with the same time, node and actor columns")
    add("--max-gap", type=float, metavar="SECONDS", help="exclude longer targets (default for arrivals: 3600)")
    add("--episode", metavar="COL", help="the episode id; each episode starts with empty memory")
    add("--known-at", metavar="COL", help="the time at which a late event became known")
    add("--edges", metavar="FILE", help="a table with source and target columns, which replaces learned edges")
    add("--edge-weight", metavar="COL", help="the weight column of the --edges table")
    add("--timezone", metavar="NAME", help="for calendars and times with no offset (default: the column's, or UTC)")
    add("--unit", choices=("s", "ms", "us", "ns"), help="the unit of numeric times")
    add_parse_options(parser)
    add_boundary_options(parser)


def create_parser() -> SingleLineParser:
    """Create the parser. Each command sets `run_command`, and each one that runs a study sets `create_task`."""
    parser = SingleLineParser(prog="tinymesh", description="Forecast from timestamped events without future leakage.")
    parser.add_argument("--version", action="version", version=tinymesh.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    data_help = "the data directory (default for downloads: TINYMESH_DATA, or the user's cache directory)"

    mbta = commands.add_parser("mbta", help="study MBTA headways, or a simulated subway if no data or dates are set")
    mbta.set_defaults(run_command=run_study, create_task=create_mbta_task)
    mbta.add_argument("--data", metavar="DIR", help=data_help)
    mbta.add_argument("--start", metavar="DATE", help="the first service date, such as 2026-07-24")
    mbta.add_argument("--end", metavar="DATE", help="the last service date")
    mbta.add_argument("--simulated-days", type=int, metavar="N", help="the number of simulated dates (default: 28)")
    add_boundary_options(mbta)
    add_study_options(mbta)

    montevideo = commands.add_parser("montevideo", help="study Montevideo's hourly bus inflow")
    montevideo.set_defaults(run_command=run_study, create_task=lambda arguments: tinymesh.montevideo(arguments.data))
    montevideo.add_argument("--data", metavar="DIR", help=data_help)
    add_study_options(montevideo)

    study = commands.add_parser("study", help="compare models and baselines on a table of events")
    study.set_defaults(run_command=run_study, create_task=create_table_task)
    add_table_options(study)
    add_study_options(study)

    backtest = commands.add_parser("backtest", help="refit and score on a rolling origin")
    backtest.set_defaults(run_command=run_backtest)
    add_table_options(backtest)
    backtest.add_argument("--folds", type=int, default=3, metavar="N", help="the number of test periods (default: 3)")
    add_study_options(backtest)

    fit = commands.add_parser("fit", help="train one model on an entire table and save it")
    fit.set_defaults(run_command=run_fit)
    add_table_options(fit)
    fit.add_argument("--out", type=Path, required=True, metavar="MODEL", help="a new file for the model")
    fit.add_argument("--arm", metavar="NAME", help="default: actor/true if there are actors, else memory/true")
    fit.add_argument("--seed", type=int, default=0, metavar="N", help="the random seed (default: 0)")
    add_training_options(fit)

    predict = commands.add_parser("predict", help="apply a saved model to new events")
    predict.set_defaults(run_command=run_predict)
    predict.add_argument("model", help="a model.safetensors file")
    predict.add_argument("file", nargs="+", help="events with the training columns, or an MBTA data directory")
    predict.add_argument("--queries", metavar="FILE", help="a table of queries (default: one after each event)")
    predict.add_argument("--out", type=Path, metavar="FILE", help="a new .parquet, .csv or .tsv file (default: stdout)")
    predict.add_argument("--device", metavar="NAME", help="the device to run on (default: CPU)")
    add_parse_options(predict)
    return parser


def select_options(arguments: argparse.Namespace, names: Sequence[str]) -> dict[str, Any]:
    """Return the options among `names` that are set in `arguments`, as keyword arguments."""
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def create_mbta_task(arguments: argparse.Namespace) -> tinymesh.Task:
    """Create the MBTA task from `arguments`."""
    return tinymesh.mbta(**select_options(arguments, ("data", "start", "end", "simulated_days", *BOUNDARY_OPTIONS)))


def create_table_task(arguments: argparse.Namespace) -> tinymesh.Task:
    """Read the tables that `arguments` names, and create the task of its `--target`."""
    if arguments.edge_weight and not arguments.edges:
        raise tinymesh.InputError("--edge-weight requires --edges")
    target = arguments.target or ("value" if arguments.value else "gap")
    function_name, accepted_options = TARGETS[target]
    options = select_options(arguments, TARGET_OPTIONS)
    if unused_options := options.keys() - accepted_options:
        raise tinymesh.InputError(f"--{min(unused_options)} has no effect with --target {target}: remove it")
    options |= select_options(arguments, ("max_gap", *BOUNDARY_OPTIONS))
    log = tinymesh.read_events(arguments.file, **select_options(arguments, EVENT_OPTIONS))
    if arguments.edges is not None:
        parse_options = select_options(arguments, ("decimal", "encoding"))
        options["edges"] = tinymesh.read_edges(arguments.edges, weight=arguments.edge_weight, **parse_options)
    if arguments.timetable is not None:
        options["timetable"] = tinymesh.read_events(arguments.timetable, **select_options(arguments, TIMETABLE_OPTIONS))
    if target == "actor-gap":
        options["of"] = "actor"
    task: tinymesh.Task = getattr(tinymesh, function_name)(log, **options)
    return task


def get_training_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the training options as keyword arguments. `--set` names are validated, so they cannot set others."""
    for name, _ in arguments.settings:
        parse_setting_name(name)
    return select_options(arguments, ("quantiles", "device")) | dict(arguments.settings)


def get_study_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments that `study` and `backtest` share."""
    output_option = {"out": arguments.out} if arguments.out else {"under": "results"}
    return select_options(arguments, ("arms", "seeds")) | output_option | get_training_options(arguments)


def print_result(result: tinymesh.Study | tinymesh.Backtest) -> None:
    """Print the summary of `result` to stdout, and its output directory to stderr."""
    print(result)
    print(f"The results are in {result.folder}; open report.html there.", file=sys.stderr)


def run_study(arguments: argparse.Namespace) -> None:
    """Run the `mbta`, `montevideo` or `study` command."""
    print_result(tinymesh.study(arguments.create_task(arguments), test=arguments.test, **get_study_options(arguments)))


def run_backtest(arguments: argparse.Namespace) -> None:
    """Run the `backtest` command."""
    print_result(tinymesh.backtest(create_table_task(arguments), arguments.folds, **get_study_options(arguments)))


def run_fit(arguments: argparse.Namespace) -> None:
    """Run the `fit` command, which trains on all the data and saves the model."""
    require_new_path(arguments.out)
    task = create_table_task(arguments)
    model = tinymesh.fit(task, arguments.arm, all_data=True, seed=arguments.seed, **get_training_options(arguments))
    model.save(arguments.out)
    validation_error = format_number(model.best_score)
    print(f"A trial run, which chose how long to train, had a validation error of {validation_error}.")
    print(f"In it, {format_row_accounting(task)}\nSaved {arguments.out}: {model}")


def run_predict(arguments: argparse.Namespace) -> None:
    """Run the `predict` command, which writes to `--out` or prints CSV."""
    require_new_path(arguments.out)
    forecaster = tinymesh.load(arguments.model, device=arguments.device)
    events = arguments.file[0] if len(arguments.file) == 1 else arguments.file
    predictions = forecaster.predict(events, arguments.queries, **select_options(arguments, PARSE_OPTIONS))
    if forecaster.model.simulated:
        print("This model was fitted on simulated data.", file=sys.stderr)
    for note in predictions.format_notes():
        print(note, file=sys.stderr)
    if arguments.out is None:
        sys.stdout.write(predictions.serialize_table(".csv").decode())
    else:
        predictions.write(arguments.out)
        print(f"Wrote {len(predictions):,} predictions to {arguments.out}.", file=sys.stderr)


def require_new_path(output_path: Path | None) -> None:
    """Raise `InputError` if `output_path` exists, so that no file is overwritten."""
    if output_path is not None and output_path.exists():
        raise tinymesh.InputError(f"{output_path} exists already: remove it, or set --out to another path")


def print_message(message: object, *_details: object, **_options: object) -> None:
    """Print `message` to stderr in one line. The signature is compatible with `warnings.showwarning`."""
    print(f"tinymesh: {' '.join(str(message).splitlines())}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` and return its exit status. A user error prints one line to stderr and returns 2."""
    arguments = create_parser().parse_args(argv)
    if argv is None:
        # This is the process's entry point. Imports allocate many long-lived objects, so collect less often,
        # and skip the collection at exit.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = print_message
            arguments.run_command(arguments)
    except BrokenPipeError:
        # Redirect stdout, or the interpreter would raise again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        print_message("interrupted; completed downloads are kept, and no file is partially written")
        return EXIT_INTERRUPTED
    except MemoryError:
        print_message("out of memory: use less data, or reduce the settings hidden, widths or candidates")
        return EXIT_USER_ERROR
    except (tinymesh.TinymeshError, OSError) as error:
        print_message(error)
        return EXIT_USER_ERROR
    return 0
