"""The OpenAPI document as a page. The usual viewers load their code from other hosts."""

import json
from typing import Any

from ..formats.page import html_text

Schema = dict[str, Any]


def render(document: Schema) -> str:
    sections: dict[str, list[str]] = {}
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            sections.setdefault(route["tags"][0], []).append(_route(method, path, route))
    sections["Bodies"] = [
        f'<h3 id="{html_text(name)}">{html_text(name)}</h3>{_about(schema)}{_fields(schema)}'
        for name, schema in document["components"]["schemas"].items()
    ]
    info = document["info"]
    head = f"<h1>{html_text(info['title'])} {html_text(info['version'])}</h1>{_about(info)}"
    return head + "".join(
        f"<h2>{html_text(tag)}</h2>{''.join(each)}" for tag, each in sections.items()
    )


def _route(method: str, path: str, route: Schema) -> str:
    rows = [
        (html_text(each["name"]), _type(each["schema"]), each.get("description", ""))
        for each in route.get("parameters", ())
        if each["in"] == "query"
    ]
    if body := route.get("requestBody"):
        rows.append(("<i>body</i>", _content(body), ""))
    for status, answer in route["responses"].items():
        if status.startswith("2"):
            rows.append((f"<i>{html_text(status)}</i>", _content(answer), ""))
    title = f"<h3><code>{method.upper()} {html_text(path)}</code></h3>"
    return title + _about({"description": route["summary"], **route}) + _table(rows)


def _fields(schema: Schema) -> str:
    rows = []
    for name, field in schema.get("properties", {}).items():
        kind = _type(field)
        if field.get("default") is not None:
            kind += f" = {html_text(json.dumps(field['default']))}"
        label = (
            f"<b>{html_text(name)}</b>" if name in schema.get("required", ()) else html_text(name)
        )
        rows.append((label, kind, field.get("description", "")))
    return _table(rows)


def _content(holder: Schema) -> str:
    return ", ".join(
        _type(each.get("schema", {})) if mime == "application/json" else html_text(mime)
        for mime, each in holder.get("content", {}).items()
    )


def _type(schema: Schema) -> str:
    if name := html_text(schema.get("$ref", "").rpartition("/")[2]):
        return f'<a href="#{name}">{name}</a>'
    if "anyOf" in schema:
        return " | ".join(map(_type, schema["anyOf"]))
    if values := schema.get("enum") or ([schema["const"]] if "const" in schema else []):
        return " | ".join(html_text(json.dumps(value)) for value in values)
    if schema.get("type") == "array":
        return f"[{_type(schema.get('items', {}))}]"
    return html_text(schema.get("type", "any"))


def _about(holder: Schema) -> str:
    parts = holder.get("description", "").split("\n\n")
    return "".join(f"<p>{_prose(part)}</p>" for part in parts if part)


def _prose(text: str) -> str:
    parts = html_text(text).split("`")
    return "".join(f"<code>{part}</code>" if odd % 2 else part for odd, part in enumerate(parts))


def _table(rows: list[tuple[str, str, str]]) -> str:
    lines = (f"<tr><td>{a}<td><code>{b}</code><td>{_prose(c)}" for a, b, c in rows)
    return f'<table class="fields">{"".join(lines)}</table>'
