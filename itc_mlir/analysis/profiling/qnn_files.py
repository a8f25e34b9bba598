"""Reads the text of `qnn-profile-viewer`, and the per-op CSV."""

import csv
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from itc_mlir.support.errors import FormatError
from itc_mlir.support.files import PathLike

SECONDS, CYCLES = "s", "cycles"
EXECUTE = "execute"

_UNITS = {
    **{unit: (SECONDS, -3 * power) for power, unit in enumerate(("s", "ms", "us", "ns"))},
    **{unit: (unit, 0) for unit in (CYCLES, "count", "inf/sec", "bytes")},
    **{unit: ("count", 3 * power) for power, unit in enumerate("kmgt", 1)},
}
"""What each unit measures, and its power of ten."""
_HEADING = re.compile(r"(.+) Stats(?: \((\w+)\))?\s*:")
_GRAPH = re.compile(r"Graph \d+ \(.*\)\s*:")
_NUMBER = r"\d+(?:\.\d*)?(?:[eE][-+]?\d+)?"
_MEASUREMENT = re.compile(rf"({_NUMBER})\s*([A-Za-z/]+)")
_OP_ID = re.compile(r"(.*?)[: ]\s*OpId_(\d{1,18})\b")
_REMARK = re.compile(r"\s*\((?:cycles|us)\)$")
_HEADER = re.compile(r"(?=.*Unit of Measurement)[^,;\t]*([,;\t])", re.IGNORECASE)
_COLUMNS = ("message", "time", "unit of measurement", "timing source", "event level")
_IDENTIFIER = "event identifier"
_PHASES = ("init", "compose graphs", "finalize", "de-init", EXECUTE)


@dataclass(frozen=True)
class Event:
    """What was measured. Ops of one name differ in `op_id`, or failing that in `repeat`."""

    phase: str
    graph: str
    name: str
    unit: str
    is_op: bool = False
    op_id: int | None = None
    repeat: int = 0


Measurements = dict[Event, dict[str, float]]
"""Each event's `average`, `min` and `max`, as far as the file has them, or else its `overall`."""


def read_qnn(path: PathLike) -> Measurements:
    try:
        lines = Path(path).read_text("utf-8-sig").splitlines()
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror or error}") from error
    except UnicodeDecodeError:
        raise FormatError(
            f"{path} is not UTF-8 text\nhint: qnn-profile-viewer turns a binary log into text"
        ) from None
    header = next((number for number, line in enumerate(lines) if _HEADER.match(line)), None)
    found = _read_text(lines, path) if header is None else _read_csv(lines, header, path)
    if not found:
        raise FormatError(f"{path} holds no measurements in the text or CSV of qnn-profile-viewer")
    return found


def _read_text(lines: list[str], path: PathLike) -> Measurements:
    found = defaultdict[Event, dict[str, float]](dict)
    phase, statistic, graph, margin = "", "", "", math.inf
    for number, line in enumerate(lines, 1):
        text, place = " ".join(line.split()), f"{path}:{number}"
        if heading := _HEADING.fullmatch(text):
            phase, statistic = heading[1].lower(), (heading[2] or "overall").lower()
            graph, margin = "", math.inf
        elif _GRAPH.fullmatch(text):
            graph = text.rstrip(": ")
        elif phase and (measured := _text_line(text, place)):
            label, unit, value = measured
            margin = min(
                margin, indent := len(line.expandtabs(4)) - len(line.expandtabs(4).lstrip())
            )
            is_op = phase == EXECUTE and (indent > margin or "OpId_" in label)
            event = _event(phase, graph, label, unit, is_op)
            while is_op and event.op_id is None and statistic in found.get(event, ()):
                event = replace(event, repeat=event.repeat + 1)
            if found[event].setdefault(statistic, value) != value:
                raise FormatError(f"{place}: {label!r} is given twice, with different values")
    _check_text(found, path)
    return dict(found)


def _text_line(line: str, place: str) -> tuple[str, str, float] | None:
    """Labels hold colons, so the value is what follows the last."""
    label, _, rest = (part.strip() for part in line.rpartition(":"))
    is_known = any(word in line for word in ("NetRun", "Backend (", "OpId_"))
    measured = _MEASUREMENT.fullmatch(rest)
    if label and measured and (is_known or measured[2].lower() in _UNITS):
        return label, *_normalized(measured[1], measured[2], f"{place}: {label!r}")
    if is_known:
        raise FormatError(f"{place}: {line!r} does not end in a number and a unit")
    return None


def _check_text(found: Measurements, path: PathLike) -> None:
    ops = {event: values for event, values in found.items() if event.is_op}
    sections = {(event.graph, statistic) for event, values in ops.items() for statistic in values}
    for event, values in found.items():
        known = [values[key] for key in ("min", "average", "max") if key in values]
        # Min and Max may be the fastest and the slowest inference, in which an op can differ.
        if not event.is_op and known != sorted(known):
            raise FormatError(
                f"{path}: the min, average and max of {event.name!r} are out of order"
            )
        for graph, statistic in sections if event.is_op else ():
            if graph == event.graph and statistic not in values:
                raise FormatError(f"{path} is cut short: {event.name!r} has no {statistic}")


def _read_csv(lines: list[str], header: int, path: PathLike) -> Measurements:
    samples, runs = defaultdict[Event, list[float]](list), [dict[Event, None]()]
    repeats = Counter[Event]()
    for event, value in _csv_rows(lines, header, path):
        if runs[-1] and (not event.is_op or (event.op_id is not None and event in runs[-1])):
            runs.append({})
            repeats.clear()
        if event.is_op:
            repeats[event] += 1
            event = replace(event, repeat=repeats[event] - 1)
            runs[-1][event] = None
        samples[event].append(value)
    _check_runs([list(run) for run in runs if run], path)
    return {
        event: {"average": fmean(values), "min": min(values), "max": max(values)}
        if event.phase == EXECUTE
        else {"overall": sum(values)}
        for event, values in samples.items()
    }


def _csv_rows(lines: list[str], header: int, path: PathLike) -> Iterator[tuple[Event, float]]:
    delimiter = next(_HEADER.finditer(lines[header]))[1]
    rows, phase = csv.reader(lines[header:], delimiter=delimiter, skipinitialspace=True), "init"
    try:
        titles = [title.strip().lower() for title in next(rows)]
        if missing := [title for title in (*_COLUMNS, _IDENTIFIER) if title not in titles]:
            raise FormatError(f"{path}:{header + 1}: the header lacks {', '.join(missing)}")
        for row in rows:
            cells, place = [cell.strip() for cell in row], f"{path}:{header + rows.line_num}"
            if not any(cells) or [cell.lower() for cell in cells] == titles:
                continue
            if len(cells) <= max(map(titles.index, (*_COLUMNS, _IDENTIFIER))):
                raise FormatError(f"{place}: the row {delimiter.join(row)!r} is cut short")
            message, time, unit, source, level = (cells[titles.index(key)] for key in _COLUMNS)
            # The identifier is not quoted, so its own commas spill into further cells.
            label = delimiter.join(
                [cells[titles.index(_IDENTIFIER)], *filter(None, cells[len(titles) :])]
            )
            if time.upper() == "UNKNOWN" or unit.upper() == "OBJECT":
                continue
            unit, value = _normalized(time, unit, f"{place}: {label!r}")
            is_op = message.upper() == "NODE" or "OpId_" in label
            if is_op or level.upper() == "ROOT":
                phase = EXECUTE if is_op else _phase(message, label, unit) or phase
            name = "NetRun" if source.upper() == "NETRUN" and not is_op else label or message
            yield _event(phase, "", name, unit, is_op), value
    except csv.Error as error:
        raise FormatError(f"{path}:{header + rows.line_num}: {error}") from error


def _phase(message: str, label: str, unit: str) -> str | None:
    """Most rows name no phase, and belong to that of the rows before them."""
    if message.lower().removesuffix(" ips") in _PHASES:
        return message.lower().removesuffix(" ips")
    named = (phase for phase in _PHASES if f"({phase.replace('-', '')}" in label.replace("-", ""))
    # An inference's rows begin with the count of its threads.
    return next(named, EXECUTE if unit == "count" else None)


def _check_runs(runs: list[list[Event]], path: PathLike) -> None:
    """The last inference must not stop partway through the ops of an earlier one."""
    if not runs or runs[-1] in runs[:-1]:
        return
    *whole, last = runs[-1]
    for run in runs[:-1]:
        if run[: len(whole)] == whole and run[len(whole) :] and whole:
            raise FormatError(f"{path} is cut short: its last inference stops at {last.name!r}")


def _event(phase: str, graph: str, label: str, unit: str, is_op: bool) -> Event:
    if is_op and (numbered := _OP_ID.match(label)):
        return Event(phase, graph, numbered[1], unit, True, int(numbered[2]))
    if label.startswith("Backend (") and label.endswith(")"):
        label = label.removeprefix("Backend (")[:-1]
    return Event(phase, graph, _REMARK.sub("", label), unit, is_op)


def _normalized(number: str, unit: str, place: str) -> tuple[str, float]:
    if unit.lower() not in _UNITS:
        raise FormatError(f"{place} has the unknown unit {unit!r}")
    if not re.fullmatch(_NUMBER, number) or float(number) > 1e30:
        raise FormatError(f"{place} has {number!r} where a measurement should be")
    name, exponent = _UNITS[unit.lower()]
    return name, float(number) * 10 ** max(exponent, 0) / 10 ** max(-exponent, 0)
