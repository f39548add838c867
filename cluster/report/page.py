"""Renders a template, and inlines its styles, scripts and data into one file."""

import base64
import hashlib
import json
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
from pydantic import TypeAdapter, ValidationError

from ...memory_hierarchy.io.durable import write_durably
from ...protocols.errors import InputError


def write_page(path: Path, template: str, **context: Any) -> Path:
    assets = Path(__file__).with_name("assets")
    sources = [resources.files("plotly") / "package_data/plotly.min.js", assets / "charts.js", assets / "timeline.js"]
    scripts = [source.read_text(encoding="utf-8") for source in sources]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(assets),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"cell": _format_cell, "duration": _format_duration, "visible": _escape_whitespace}
    environment.policies |= {"json.dumps_function": _dump_json, "json.dumps_kwargs": {}}
    page = environment.get_template(template).render(
        scripts=scripts,
        policy=_build_security_policy(scripts),
        style=(assets / "report.css").read_text(encoding="utf-8"),
        **context,
    )
    write_durably(path, page.encode(errors="replace"))
    return path


def parse_json_record[T](record_type: type[T], data: bytes, path: Path) -> T:
    """Parses the JSON `data` as `record_type`. `path` names the file in the error."""
    try:
        return TypeAdapter(record_type).validate_json(data)
    except ValidationError:
        raise InputError(f"{path} is damaged, or from a later release. Restore it, or upgrade latenthive.") from None


def _build_security_policy(scripts: list[str]) -> str:
    """A Content-Security-Policy that allows only `scripts`, by hash, and no network requests."""
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    script_hashes = " ".join(f"'sha256-{digest}'" for digest in digests)
    return (
        f"default-src 'none'; script-src {script_hashes}; style-src 'unsafe-inline'; img-src data: blob:; "
        "base-uri 'none'; form-action 'none'"
    )


def _dump_json(value: Any) -> str:
    return TypeAdapter(Any).dump_json(value).decode()


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    if isinstance(value, list):
        return ", ".join(map(_format_cell, value))
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _format_duration(seconds: float) -> str:
    for size, unit in ((86_400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.3g} s" if seconds >= 1 else f"{max(seconds, 0) * 1000:.0f} ms"


def _escape_whitespace(token: str) -> str:
    """Makes spaces and control characters visible, since many tokens differ only in those."""
    return "".join("·" if char == " " else char if char.isprintable() else ascii(char)[1:-1] for char in token)
