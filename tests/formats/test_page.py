"""The page builder that the reports and the gateway share."""

import base64
import hashlib
import re

from kernel_pool.sdk.text import html_page, html_table, html_text


def rules_of(page):
    return re.findall(r'"Content-Security-Policy" content="([^"]*)"', page)[0]


def test_a_page_escapes_its_title_and_allows_no_script():
    page = html_page("</title><script>", [html_table(["A"], [[html_text('\x1b[31m<b "\x07')]])])
    assert "<script" not in page and "<td>&lt;b &quot;\\x07" in page
    assert rules_of(page).startswith("default-src 'none'") and "script-src" not in rules_of(page)
    assert html_table(["A"], []) == ""


def test_a_page_with_a_script_allows_just_that_script_and_its_own_style():
    page = html_page("t", [], "p { margin: 0 }", "go()")
    for tag in ("script", "style"):
        [source] = re.findall(rf"(?s)<{tag}[^>]*>(.*?)</{tag}>", page)
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        assert f"{tag}-src 'sha256-{digest}';" in rules_of(page)
