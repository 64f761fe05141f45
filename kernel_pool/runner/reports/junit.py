"""A run as JUnit XML, with a test case for each notebook."""

import re
from pathlib import PurePath
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from ...formats.terminal import inert, one_line, without_colour
from ..job import Job
from . import text
from .text import Summary


def render(summary: Summary) -> bytes:
    root = Element("testsuites", name="kpool")
    suite = SubElement(root, "testsuite", name="notebooks")
    for job in summary.jobs:
        _add_case(suite, job, summary.ending and summary.ending[1])
    if summary.ending and not summary.jobs:
        case = SubElement(suite, "testcase", classname="notebooks", name="kpool run", time="0")
        SubElement(case, "error", message=_legal(summary.ending[1]))
    counts = {"failures": "failure", "errors": "error", "skipped": "skipped"}
    totals = {name: str(len(suite.findall(f"*/{tag}"))) for name, tag in counts.items()}
    for element in (root, suite):
        element.attrib |= {"tests": str(len(suite)), **totals, "time": f"{summary.seconds:.3f}"}
    indent(root)
    return tostring(root, "utf-8", xml_declaration=True) + b"\n"


def _add_case(suite: Element, job: Job, ending: str | None) -> None:
    folders = PurePath(job.relative).parent.parts
    about = {
        "classname": ".".join(folders) or "notebooks",
        "name": job.name,
        "file": job.target.shown,
    }
    case = SubElement(suite, "testcase", {key: _legal(value) for key, value in about.items()})
    case.set("time", f"{job.seconds:.3f}")
    if job.cached:
        SubElement(SubElement(case, "properties"), "property", name="cached", value="true")
    if job.status == "failed":
        problems = job.progress.failures
        message = _legal(one_line(problems[0].message))
        failure = SubElement(case, "failure", type=problems[0].kind, message=message)
        traces = (each.traceback for each in problems if each.traceback)
        lines = [*text.failures(job), "", *traces, "", *text.variables(job)]
        failure.text = _legal("\n".join(lines).rstrip())
    elif job.status not in ("passed", "cached"):
        # A run that was cut short must not look green.
        reason = job.error or ending
        message = _legal(one_line(str(reason or "left out by --fail-fast")))
        SubElement(case, "error" if reason else "skipped", message=message)
    if notes := text.notes(job):
        SubElement(case, "system-out").text = _legal("\n".join(notes))


def _legal(words: str) -> str:
    """The text without the characters that XML cannot hold."""
    return re.sub("[\b\ufffe\uffff]", "\ufffd", inert(without_colour(words)))
