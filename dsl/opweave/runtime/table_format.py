"""The tuning table's file: JSON, with one entry a line. docs/tuning.md describes it."""

from __future__ import annotations

import json
from dataclasses import MISSING, dataclass, fields
from typing import Any, TypeVar

from ..schedules.choices import Choice, Config
from ..schedules.registry import CONFIG_TYPES
from .files import parse_json

FORMAT, VERSION = "opweave-tuning", 1
_BY_FORM = {kind.FORM: kind for kind in CONFIG_TYPES}
_T = TypeVar("_T")


class Unreadable(Exception):
    """Why some bytes are not a table."""


@dataclass(frozen=True, order=True)
class CallKey:
    """What a table tells calls apart by, as JSON."""

    main: str  # sizes, dtypes, static arguments and alignments
    details: str  # unit-stride axes, and which optional index tensors came; an entry also serves calls that differ here


@dataclass(frozen=True)
class Entry:
    call: CallKey
    rows: tuple[int, int | None]  # the first and the last, if there is a last
    choice: Choice
    note: str  # for people

    def covers(self, rows: int) -> bool:
        return self.rows[0] <= rows <= (rows if self.rows[1] is None else self.rows[1])


@dataclass(frozen=True)
class Table:
    device: str
    op: str
    spec: str  # its fingerprint
    entries: tuple[Entry, ...]


def choice_record(choice: Choice) -> dict[str, Any]:
    stages = {str(stage): _config_record(config) for stage, config in choice.configs}
    return {"body": choice.body, "stages": stages}


def _config_record(config: Config) -> dict[str, Any]:
    return {"form": config.FORM} | dict(pair for pair in vars(config).items() if pair not in config.OPTIONAL.items())


def encode(table: Table) -> bytes:
    head = {"format": FORMAT, "version": VERSION, "device": table.device, "op": table.op, "spec": table.spec}
    records = [
        {
            "note": entry.note,
            "call": json.loads(entry.call.main),
            "details": json.loads(entry.call.details),
            "rows": entry.rows,
            **choice_record(entry.choice),
        }
        for entry in table.entries
    ]
    lines = ",\n".join(f"  {json.dumps(record)}" for record in records)
    return f'{json.dumps(head)[:-1]}, "entries": [\n{lines}\n]}}\n'.encode()


def decode(data: bytes) -> Table:
    try:
        record = parse_json(data)
    except ValueError as error:
        raise Unreadable(f"it is not JSON: {error}") from None
    if _field(record, "format", str) != FORMAT:
        raise Unreadable(f"its format is not {FORMAT}")
    if (version := _field(record, "version", int)) != VERSION:
        raise Unreadable(f"its version is {version}, and this opweave reads {VERSION}")
    device, op, spec = (_field(record, name, str) for name in ("device", "op", "spec"))
    entries = []
    for number, entry in enumerate(_field(record, "entries", list)):
        try:
            entries.append(_entry(entry))
        except Unreadable as error:
            raise Unreadable(f"in entry {number}, {error}") from None
    return Table(device, op, spec, tuple(entries))


def _field(record: Any, name: str, kind: type[_T]) -> _T:
    if not isinstance(record, dict) or name not in record:
        raise Unreadable(f"{name} is missing")
    if type(value := record[name]) is not kind:
        raise Unreadable(f"{name} is {value!r:.40}, expected {kind.__name__}")
    return value


def _entry(record: Any) -> Entry:
    rows, stages = _field(record, "rows", list), _field(record, "stages", dict)
    if [*map(type, rows)] not in ([int, int], [int, type(None)]):
        raise Unreadable(f"rows is {rows!r:.40}, expected the first and the last")
    if not all(map(str.isdecimal, stages)):
        raise Unreadable(f"stages has the keys {list(stages)!r:.40}, expected numbers")
    configs = {int(stage): _config(config) for stage, config in stages.items()}
    choice = Choice(_field(record, "body", int), tuple(sorted(configs.items())))
    call = CallKey(json.dumps(_field(record, "call", list)), json.dumps(_field(record, "details", list)))
    return Entry(call, (rows[0], rows[1]), choice, str(record.get("note", "")))


def _config(record: Any) -> Config:
    if (form := _field(record, "form", str)) not in _BY_FORM:
        raise Unreadable(f"form is {form!r:.40}, expected one of {', '.join(_BY_FORM)}")
    kind = _BY_FORM[form]
    given = [field.name for field in fields(kind) if field.name in record or field.default is MISSING]
    values = {name: _field(record, name, type(kind.SPACE[name][0])) for name in given}
    for name, value in values.items():
        if value not in kind.SPACE[name]:
            raise Unreadable(f"{name} is {value}, expected one of {kind.SPACE[name]}")
    return kind(**values)
