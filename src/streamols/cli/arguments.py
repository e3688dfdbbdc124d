"""The commands and their options."""

import argparse
import csv
import datetime as dt
import difflib
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NoReturn

from ..data.durations import NOT_A_DURATION, parse_duration, parse_months

_COV_TYPES = ["nonrobust", "HC0", "HC1", "HC2", "HC3", "cluster", "CR3", "HAC", "DK"]
_POSITIONAL = {"inputs", "topic", "states", "state"}
_EXAMPLES = """\
examples:
  streamols fit sales.csv --target revenue
  streamols fit 'logs/*.parquet' --formula 'log(y) ~ x + C(city)' --cov HC1 --save day1.ols
  streamols fit data.csv --target y --features a,b --by store --json
  tail -f readings.jsonl | streamols fit - --target y --window 1h --time ts --every 5s
  streamols path returns.csv --target excess --by asset --window 252 --keep date
  streamols merge day*.ols --save total.ols
  streamols show total.ols
  streamols predict total.ols new.csv"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"streamols: error: {message} (see {self.prog} --help)\n")


class _Once(argparse.Action):
    """Left to argparse, the last of two values would win in silence."""

    def __call__(self, parser: Any, namespace: Any, value: object, flag: str | None = None) -> None:
        if getattr(namespace, self.dest) is not self.default:
            parser.error(f"{flag} is given twice")
        setattr(namespace, self.dest, value)


class _Command(_Parser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        arguments, unknown = super().parse_known_args(args, namespace)
        for flag in (word.partition("=")[0] for word in unknown if re.match(r"--.", word)):
            nearest = difflib.get_close_matches(flag, flags({*vars(arguments), "help"} - _POSITIONAL), n=1)
            self.error(f"there is no option {flag}" + "".join(f"; did you mean {n}?" for n in nearest))
        # Left to argparse, this would hide a misspelling of either.
        if "target" in arguments and arguments.target is None and arguments.formula is None:
            self.error("one of the arguments --target --formula is required")
        if getattr(arguments, "lags", None) is not None:
            if (arguments.cov or "HAC") not in ("HAC", "DK") or arguments.cluster:
                self.error("--lags is for --cov HAC and --cov DK")
            arguments.cov = arguments.cov or "HAC"
        elif "lags" in arguments and arguments.cov in ("HAC", "DK"):
            self.error(f"--cov {arguments.cov} needs the longest lag, as in --lags 4")
        return arguments, unknown


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"streamols {version('streamols')}")
        parser.exit()


def duration(text: str) -> dt.timedelta:
    if not (length := parse_duration(text)):
        raise argparse.ArgumentTypeError(f"{text!r} {NOT_A_DURATION}")
    return length


def rows_or_duration(text: str) -> float | dt.timedelta:
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text) if "." in text else int(text)
    return dt.timedelta() if parse_duration(text) == dt.timedelta() else duration(text)  # a delay may be "0s"


def lags(text: str) -> int | str:
    return text if text == "auto" else int(text)


def window(text: str) -> float | dt.timedelta | str:
    return text if parse_months(text) else rows_or_duration(text)


def names(text: str) -> list[str]:
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty")
    return [name.strip() for name in next(csv.reader(text.splitlines(), skipinitialspace=True))]


def rows(text: str) -> list[int | str]:
    return [int(part) if part.isdecimal() else part for part in map(str.strip, text.split(","))]


def numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",")]


def slopes(text: str) -> dict[str, float]:
    return {name.strip(): float(value) for name, _, value in (pair.rpartition("=") for pair in names(text))}


def probability(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and 1")
    return float(text)


def share(text: str) -> tuple[int, int]:
    index, count = map(int, text.split("/"))
    return index, count


def separator(text: str) -> str:
    return "\t" if text in ("tab", r"\t") else text


_COLUMNS: dict[str, Any] = {"type": names, "action": "extend", "metavar": "A,B"}
_SWITCH: dict[str, Any] = {"action": "store_true"}


def add_model(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("the model")
    add = group.add_mutually_exclusive_group().add_argument
    add("--target", metavar="COLUMN", help="the column to explain")
    add("--formula", help="such as 'log(y) ~ x + C(city)', 'y ~ x | firm + year' or 'y ~ x | d ~ z'")
    add = group.add_argument
    add("--features", **_COLUMNS, help="with --target; by default all other numeric columns")
    add("--exclude", **_COLUMNS, default=[], help="columns to leave out of that default")
    add("--no-intercept", **_SWITCH, help="fit through the origin")
    add("--l2", type=float, default=0.0, metavar="PENALTY", help="ridge penalty on the slopes")
    add("--weights", metavar="COLUMN", help="the weight of each row")
    add("--weighting", choices=["precision", "frequency"], default="precision", help="what weights mean")
    add("--fourth-moments", **_SWITCH, help="keep what --cov HC1 and --assumptions need, to use later")
    add("--max-features", type=int, metavar="N", help="change the limit on the number of columns")
    add("--invalid", choices=["raise", "drop"], help="for a row with inf, no time or an undefined term")
    add("--min-periods", type=int, metavar="N", help="give no coefficients until there are this many rows")
    add("--prior", type=slopes, metavar="A=1,B=0", help="the slopes that --l2 shrinks toward")
    add("--window", type=window, metavar="SPAN", help="fit only the latest rows (252) or time (1h, 6mo)")
    add("--half-life", type=rows_or_duration, metavar="SPAN", help="forget gradually, by rows or time")
    add("--outliers", choices=["keep", "drop"], help="drop: set aside rows that the fit makes implausible")
    add("--outlier-limit", type=float, metavar="SE", help="the error that is implausible; by default 5")
    add("--drift", type=float, metavar="ROWS", help="keep a drift alarm; one false alarm in so many rows")
    add("--time", metavar="COLUMN", help="each row's time, for a span in time or for --lags")


def add_report(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("the report")
    add = group.add_argument
    add("--by", **_COLUMNS, help="one regression for each key")
    add("--cov", choices=_COV_TYPES, help="the kind of standard errors")
    add("--cluster", **_COLUMNS, help="errors clustered by one key or several")
    add("--df", choices=["effective", "clusters"], help="the clusters that tests count; fixest counts all")
    add("--bootstrap", action="append", metavar="TEST", help="wild cluster bootstrap of 'd' or 'a = b'")
    add("--reps", type=int, metavar="N", help="its replicates (9999)")
    add("--seed", type=int, metavar="N", help="the seed of its signs (0)")
    add("--fixed-effects", **_COLUMNS, help="a constant for each value of each key; a^b is the pair")
    add("--l1", type=float, metavar="PENALTY", help="lasso penalty on the slopes")
    add("--standardize", **_SWITCH, help="penalise the slopes per standard deviation")
    add("--hide", **_COLUMNS, help="terms to keep out of the table, such as 'C(city)'")
    add("--alpha", type=probability, help="0.05 gives 95%% intervals (the default)")
    add("--adjust", choices=["holm", "fdr_bh"], help="adjust each term's p-values over the keys and targets")
    add("--pooled", **_SWITCH, help="one regression over all the groups")
    add("--assumptions", **_SWITCH, help="test linearity, collinearity, constant variance and normality")
    add("--plot", metavar="IMAGE", help="draw the coefficients and their intervals (.png, .svg, .pdf)")
    add = group.add_mutually_exclusive_group().add_argument
    add("--json", **_SWITCH, help="print JSON, one line for each report")
    add("--csv", **_SWITCH, help="print the table of coefficients, or of groups, as CSV")


def add_long_run(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("series, and choosing a model").add_argument
    add("--lags", type=lags, metavar="N", help="errors robust to autocorrelation up to this lag, or auto")
    add("--unit", metavar="COLUMN", help="take those lags within each unit of a panel")
    add("--folds", type=int, metavar="N", help="a lasso whose penalty is chosen by cross-validation")
    add = command.add_argument_group("saving and long runs").add_argument
    add("--save", metavar="STATE", help="save the model, to show, merge or predict from")
    add("--every", type=duration, metavar="TIME", help="also print the fit this often, such as 5s")
    add("--checkpoint", metavar="STATE", help="save here as the run goes, and resume from here")
    add("--checkpoint-every", type=duration, default="1s", metavar="TIME", help="how often (1s)")


def add_cells(add: Callable[..., object]) -> None:
    add("--where", metavar="CONDITION", help="only these rows, in SQL: \"year > 2020 and city <> 'Oslo'\"")
    add("--na-values", **_COLUMNS, default=[], help="further cells that mean missing")
    add("--time-format", metavar="FORMAT", help="such as '%%d/%%m/%%Y'; for numbers s, ms, us, ns or days")


def add_inputs(command: argparse.ArgumentParser) -> None:
    files = "files, globs or folders of CSV, JSON Lines, Parquet, Arrow, Excel or Stata; - for standard input"
    command.add_argument("inputs", nargs="+", metavar="INPUT", help=files)
    add = command.add_argument_group("reading files").add_argument
    add("--sheet", metavar="NAME", help="the sheet of a workbook that has several")
    add("--separator", type=separator, metavar="CHAR", help="by default a comma, semicolon, tab, | or spaces")
    add("--decimal", metavar="MARK", help="the decimal mark, . or ,")
    add("--thousands", metavar="MARK", help="the mark between thousands")
    add("--encoding", default="utf-8", help="such as cp1252 or utf-16 (utf-8)")
    add("--names", **_COLUMNS, default=[], help="the columns of a file that has no header")
    add("--skip-rows", type=rows, action="extend", default=[], metavar="2,5-9,14-", help="rows to ignore")
    add("--text", **_COLUMNS, default=[], help="columns to take as text though they look numeric")
    add_cells(add)


def add_path(add: Callable[..., object]) -> None:
    add("--delay", type=rows_or_duration, metavar="SPAN", help="use each label only once it is this old")
    add("--bse", **_SWITCH, help="add standard errors")
    add("--residuals", **_SWITCH, help="add recursive residuals")
    add("--statistics", **_SWITCH, help="add nobs, R-squared, t-values and p-values")
    add("--keep", **_COLUMNS, default=[], help="input columns to copy to the output")


def add_kafka(command: argparse.ArgumentParser) -> None:
    command.add_argument("topic", metavar="TOPIC", help="its name")
    add = command.add_argument_group("the topic").add_argument
    add("--brokers", metavar="HOST:PORT", help="one or more, with commas between")
    add("--client-config", metavar="FILE", help="librdkafka's settings (TLS, SASL), as lines of name=value")
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="one such setting, but no secret")
    add("--partitions", type=numbers, metavar="0,1", help="read only these")
    add("--share", type=share, default="0/1", metavar="I/N", help="read share 0, 1, ... of N consumers")
    add("--to-end", **_SWITCH, help="stop at the topic's present end")
    add("--skip-lost", **_SWITCH, help="go on if retention has deleted unread messages")
    add("--timeout", type=duration, default="30s", metavar="TIME", help="how long brokers may be away (30s)")
    add_cells(add)
    add = command.add_argument_group("a JSON line for each message").add_argument
    add("--emit", **_SWITCH, help="print its prediction, score and flags, in place of the fit")
    add("--emit-topic", metavar="TOPIC", help="send those lines to this topic")
    add_path(add)


def add_totals(command: argparse.ArgumentParser) -> None:
    command.add_argument("--keep-totals", **_SWITCH, help="fit rows that look like totals")


def add_state(command: argparse.ArgumentParser) -> None:
    command.add_argument("state", metavar="STATE", help="a file that --save or --checkpoint wrote")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """The arguments. An option that only other commands have is None."""
    top, options = _parser()
    return argparse.Namespace(**dict.fromkeys(options) | vars(top.parse_args(argv)))


def flags(names: Iterable[str] | None = None) -> list[str]:
    """The options of these names, or of all the commands."""
    return [f"--{name.replace('_', '-')}" for name in names or _parser()[1]]


@cache
def _parser() -> tuple[argparse.ArgumentParser, set[str]]:
    """The parser, and the names of all the commands' options."""
    top = _Parser("streamols", epilog=_EXAMPLES, formatter_class=argparse.RawDescriptionHelpFormatter)
    top.description = "Exact least squares on files and streams of any size."
    top.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = top.add_subparsers(dest="command", required=True, title="commands", parser_class=_Command)

    def command(name: str, usage: str, purpose: str, *groups: Callable[..., None]) -> Callable[..., object]:
        """Add a command with these groups of arguments, and return the way to add more."""
        added = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        added.usage = f"%(prog)s {usage} [options]"
        added.register("action", None, _Once)
        added.add_argument("--quiet", **_SWITCH, help="show no progress")
        for add_group in groups:
            add_group(added)
        return added.add_argument

    usage = "INPUT... (--target COLUMN | --formula FORMULA)"
    add = command("fit", usage, "fit a model", add_model, add_report, add_long_run, add_inputs, add_totals)
    add("--influential", type=int, metavar="N", help="list the rows that move the fit most")
    add("--plot-kind", choices=["line", "paths", "cusum"], help="draw this, not the coefficients")

    purpose = "print the fit after each row, and the prediction before it, as CSV"
    add = command("path", usage, purpose, add_model, add_inputs, add_totals)
    add("--by", **_COLUMNS, help="a path for each key")
    add_path(add)
    add("--scores", **_SWITCH, help="add each row's score, its prediction's error, and its flags")
    add("--save", metavar="STATE", help="save the model, to go on from")

    usage = "TOPIC --brokers HOST:PORT --target COLUMN"
    purpose = "fit a Kafka topic of JSON messages, counting each once"
    command("kafka", usage, purpose, add_kafka, add_model, add_report, add_long_run)

    add = command("merge", "STATE... [--save STATE]", "add saved models together", add_report)
    add("states", nargs="+", metavar="STATE", help="files or globs that fit --save wrote")
    add("--save", metavar="STATE", help="save the total")

    command("show", "STATE", "report on a saved model", add_state, add_report)

    purpose = "predict new rows, with intervals, as CSV"
    add = command("predict", "STATE INPUT...", purpose, add_state, add_inputs)
    add("--alpha", type=probability, default=0.05, help="0.05 gives 95%% intervals (the default)")
    add("--cov", choices=["nonrobust", "HC0", "HC1", "HAC"], help="the kind of standard errors")
    add("--keep", **_COLUMNS, default=[], help="input columns to copy to the output")
    add("--json", **_SWITCH, help="print JSON Lines")

    add = command("warm-up", "[--all-cpus]", "compile every kernel now, as when an image is built")
    add("--all-cpus", **_SWITCH, help="for both AVX2 and AVX-512")
    return top, {action.dest for each in commands.choices.values() for action in each._actions}
