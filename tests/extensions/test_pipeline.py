import pytest

import kernel_pool as kp
from checkouts import command, project, snapshot
from kernel_pool_extensions import Workspace, run_pipeline
from support import PATIENCE, notebook, web_server

KEY = "chirp-chirp-1234"
FETCH = "python -c \"import urllib.request as r; r.urlopen('{}/posted', open('dist/a.txt', 'rb').read())\""


@pytest.fixture
def run(tmp_path, pool, monkeypatch):
    monkeypatch.setenv("DEPLOY_KEY", KEY)

    def run_it(steps, policy=None, **options):
        text = steps.replace("\n[", "\n[tool.kpool.pipeline.")
        space = Workspace(project(run_it.root, {"pyproject.toml": text}), policy, pool=pool)
        return run_pipeline(space, **options)

    run_it.root = project(tmp_path / "work", {"a.py": "x = 1\n"})
    return run_it


def statuses(result):
    return {each.name: each.status for each in result.steps}


def test_each_step_has_only_what_it_names(run, canary, tmp_path):
    policy = kp.Policy(timeout=PATIENCE, read=[canary], network=True, env=["DEPLOY_KEY"])
    with web_server({}) as server:
        steps = f"""
[build]
run = '''mkdir dist; echo built > dist/a.txt; echo 2 > a.py
test -z "$DEPLOY_KEY"; test ! -e {canary}; if {FETCH.format(server.url)}; then false; fi'''
outputs = "dist"
[deploy]
run = '''grep 'x = 1' a.py; echo $DEPLOY_KEY; printf $DEPLOY_KEY | base64; cat {canary}; {FETCH.format(server.url)}'''
secrets = ["DEPLOY_KEY"]
allow_hosts = ["{server.place}"]
read = "../outside"
"""
        assert not run(steps, policy).approved and run(steps, dry_run=True).ok
        before, shown = snapshot(run.root), []
        assert not run(steps, approve=shown.append).ok and not server.heard
        result = run(steps, policy, approve=True, output=tmp_path / "out")
    assert (
        f"with the secret DEPLOY_KEY\n    with the host {server.place}\n    with to read {canary.parent}"
        in shown[0]
    )
    assert result.ok and len(server.heard) == 1, result
    assert (
        result.steps[1].output.startswith("x = 1\n***\n***") and "tweet" in result.steps[1].output
    )
    assert (tmp_path / "out/dist/a.txt").read_text() == "built\n" and snapshot(run.root) == before


@pytest.mark.parametrize(
    ("step", "said"),
    [
        ('run = """false\ntrue"""', "exit code 1"),
        ('run = "sleep 60"\ntimeout = 0.3', "0.3 s"),
        ('run = "true"\noutputs = ["dist"]', "made no file that matches dist"),
        (
            'run = "echo $DEPLOY_KEY > k"\noutputs = "k"\nsecrets = "DEPLOY_KEY"',
            "its output k holds a secret",
        ),
        *(
            (f'run = "{command}"\noutputs = "k"\nsecrets = "DEPLOY_KEY"', "k holds a secret")
            for command in (
                "printf $DEPLOY_KEY | base64 -w 5 > k",
                "yes $DEPLOY_KEY | head -n 99 | gzip > k",
                "yes $DEPLOY_KEY | head -n 99 > a; python -m zipfile -c k a",
            )
        ),
    ],
)
@pytest.mark.quick
def test_it_stops_at_the_first_failure(run, step, said):
    result = run(f'\n[one]\n{step}\n[two]\nrun = "true"', approve=True)
    assert (
        statuses(result) == {"one": "failed", "two": "not_run"} and said in result.steps[0].detail
    )


def test_the_review_gate_and_the_notebooks(run, monkeypatch):
    monkeypatch.setenv("KPOOL_ENV", "DEPLOY_KEY")
    notebook(
        run.root / "docs/n.ipynb",
        "import os\nassert 'DEPLOY_KEY' not in os.environ",
        "open('../a.py', 'w').close()",
    )
    project(
        run.root,
        {
            "pyproject.toml": "[tool.kpool.review]\ntypes = false\n[tool.kpool.pipeline.notebooks]\n[tool.kpool.pipeline.review]\n",
            "b.py": "print(nothing)\n",
        },
    )
    status, said = command("pipeline", cwd=run.root)
    assert status == 1 and said.startswith("notebooks: passed") and "(1 passed)" in said
    assert "    b.py:1:7: error: Undefined name" in said and said.endswith(
        "The pipeline stopped at review.\n"
    )
    assert (run.root / "a.py").read_text() == "x = 1\n"
    assert "move --network to" in command("pipeline", "--network", cwd=run.root)[1]


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        ("", "has no pipeline"),
        ("\n[build]", "needs either run"),
        ('\n[a]\nrun = "x"\nsecrts = []', "did you mean 'secret"),
        ('\n[a]\nrun = "x"\nnetwork = "no"', "network in .* should be a valid boolean"),
        ('\n[a]\nrun = "x"\noutputs = "../x"', "outside the project"),
        ('\n[a]\nrun = "true"\n[b]\nrun = "x"\nsecrets = "UNSET_KEY"', "UNSET_KEY is not set"),
        ('\n[a]\nrun = "x"\nsecrets = "GITHUB_TOKEN"', "stays on the host"),
        ('\n[a]\nrun = "x"\nread = "."', "where git keeps credentials"),
    ],
)
def test_a_bad_pipeline_is_refused_before_any_step(run, steps, said):
    (run.root / ".git").mkdir()
    with pytest.raises(kp.InvalidRequest, match=said):
        run(steps, approve=True, on_step=pytest.fail)
