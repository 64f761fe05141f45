import pytest

from kernel_pool.errors import InvalidRequest
from kernel_pool_extensions.generation import generate, list_templates
from kernel_pool_extensions.generation.catalogue import Template, _ours, close_templates

AWKWARD = 'a\'b"c""" \\ $(echo x) `echo y` ${z} {{ 7 * 7 }} */ --\n\té\u2028\'; x'
# The text is also put in a comment, from which it must not get out.
ECHOES = {
    "python": "# {{ text }}\ndef echo():\n    return {{ text }}\n",
    "deno": "/* {{ text }} */ // {{ text }}\nfunction echo() { return {{ text }}; }\n",
    "bash": '# {{ text }}\nsay() { local t={{ text }}; printf %s "${t:0:${#t}}"; }\n',
    "sql": "-- {{ text }}\nCREATE MACRO echo() AS {{ text }};\n",
}


@pytest.mark.parametrize("template", _ours(), ids=lambda each: each.name)
def test_each_of_ours_passes_its_own_checks(template, pool):
    result = generate(template.name, mode="template", pool=pool)
    assert result.verdict.verified, result.verdict.summary
    assert f"those of the template {template.name}" in result.verdict.summary
    assert [each for each in result.verdict.findings if each.severity != "info"] == []
    peers = [each for each in _ours() if each.language == template.language]
    assert close_templates(template.description, peers)[0] == (template, [])


def test_they_span_the_four_languages():
    assert len(_ours()) >= 15
    assert {each.language for each in _ours()} == set(ECHOES)


@pytest.mark.parametrize("language", ECHOES)
def test_text_stays_text_in_a_users_template(language, pool, tmp_path):
    lines = [f'language = "{language}"', 'description = "x"', f"code = '''{ECHOES[language]}'''"]
    text = "\n".join([*lines, "[parameters]", 'text = ""'])
    (tmp_path / "mine.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    how = {"templates": tmp_path, "parameters": {"text": AWKWARD}, "examples": [((), AWKWARD)]}
    result = generate("mine", pool=pool, **how)
    assert result.verdict.verified, result.verdict.summary


def test_any_text_names_a_table(pool):
    parameters = {"table": 'my "t"; DROP TABLE x', "value": "größe", "n": 2}
    result = generate("sql-top-per-group", parameters=parameters, pool=pool)
    assert result.verdict.verified, result.verdict.summary
    assert 'FROM "my ""t""; DROP TABLE x"' in result.code


def test_a_template_that_fails_its_own_examples_is_refused(pool, tmp_path):
    (tmp_path / "python-chunks.toml").write_text(
        'description = "x"\ncode = "def f(): return 1"\nexamples = "[[[], 2]]"'
    )
    result = generate("python-chunks", templates=tmp_path, pool=pool)
    assert (result.ok, result.code) == (False, None)
    assert "should give 2" in result.verdict.summary


@pytest.mark.parametrize(
    ("code", "given", "said"),
    [
        ("{{ x.__class__.__mro__ }}", {}, "unsafe"),
        ("{% include 'other' %}", {}, "no loader"),
        ("{{ missing }}", {}, "'missing' is undefined"),
        ("{% if %}", {}, "cannot render"),
        ("{% for _ in range(99999) %}abc{% endfor %}", {}, "over 200,000 characters"),
        ("{{ x | name }}", {"x": "f(): pass\nimport os"}, "is not a name in python"),
        ("{{ x | name }}", {"x": "class"}, "is not a name in python"),
        ("{{ x }}", {"x": "a\0"}, "NUL"),
        ("{{ x }}", {"x": 3}, "cannot be 3"),
        ("{{ x }}", {"xx": ""}, "did you mean 'x'"),
    ],
)
def test_bad_templates_and_parameters_are_named(code, given, said):
    template = Template(
        name="t", language="python", description="", code=code, parameters={"x": ""}
    )
    with pytest.raises(InvalidRequest, match=said):
        template._render(given)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("code = ", "Invalid value"),
        ('code = ""', "description: field required"),
        ('language = "c"', "'c'"),
    ],
)
def test_a_bad_file_is_named(text, said, tmp_path):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(InvalidRequest, match=rf"bad\.toml.*{said}"):
        list_templates(tmp_path)
