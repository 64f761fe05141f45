import random
import runpy
import shutil
import statistics

import psutil
import pytest

import kernel_pool as kp
from checkouts import command, project, snapshot
from endpoint import Endpoint, Status, code
from kernel_pool_extensions import STRATEGIES, Workspace, evolve
from kernel_pool_extensions.evolution.attempts import Attempt
from kernel_pool_extensions.evolution.confirming import chance
from kernel_pool_extensions.evolution.measuring import Baseline
from kernel_pool_extensions.evolution.program import Program
from kernel_pool_extensions.evolution.searching import Leaderboard
from kernel_pool_extensions.evolution.strategies import Member, Situation
from support import PATIENCE, ROOT, available, wait_for

PROGRAM = "A = 1.0\n# EVOLVE-BLOCK-START\ndef f():\n    return 1.0  # a guess\n# EVOLVE-BLOCK-END\n"
EVALUATOR = "import runpy\ndef evaluate(path):\n    return {'combined_score': -abs(runpy.run_path(path)['f']() - 3)}\n"


@pytest.fixture
def search(tmp_path, pool, monkeypatch):
    """With `script`, those are the candidates, or the bodies of `f`."""
    root = project(tmp_path / "work", {"program.py": PROGRAM, "evaluator.py": EVALUATOR})

    def run(script=None, files=None, policy=None, **options):
        project(root, files or {})
        if script:
            codes = iter(e if "def " in e else PROGRAM.replace("return 1.0", e) for e in script)
            monkeypatch.setitem(STRATEGIES, "script", lambda _: next(codes))
            options |= {"strategy": "script", "attempts": len(script)}
        given = {"evaluator": "evaluator.py", "timeout": PATIENCE} | options
        given = {k: root / v if str(v).endswith(".py") else v for k, v in given.items()}
        return evolve(root / "program.py", workspace=Workspace(root, policy, pool=pool), **given)

    run.root = root
    return run


def states(run):
    return [each.state for each in run.attempts]


@pytest.mark.parametrize(
    ("name", "flags"), [("packing", []), ("forecast", ["--holdout", "holdout.py"])]
)
def test_the_examples_improve_on_cases_that_the_search_never_saw(tmp_path, name, flags):
    root = shutil.copytree(ROOT / "docs/examples" / name, tmp_path / name)
    before = snapshot(root)

    def score():
        random.seed(99)
        evaluate = runpy.run_path(root / "evaluator.py")["evaluate"]
        cases = [{"seeds": range(500, 520)}] if flags else [{}] * 10
        return statistics.fmean(
            evaluate(str(root / "program.py"), **e)["combined_score"] for e in cases
        )

    was, words = score(), ["evolve", "run", "program.py", "--evaluator", "evaluator.py", *flags]
    words += ["--seed", 1, "--attempts", 30, "--timeout", 20, "--report", tmp_path / "r.html"]
    status, said = command(*words, "--test-command", "true", "--apply", "--yes", cwd=root)
    assert Workspace(root).proposal()._terms.test_command == "true"  # also for a later `apply`
    assert status == 0 and "held-out  ok" in said and score() > was * 1.05
    page = (tmp_path / "r.html").read_text()
    assert "<svg" in page and "<ins>+" in page and "<script" not in page
    assert command("evolve", "rollback", cwd=root)[0] == 0 and snapshot(root) == before


def test_what_hangs_crashes_or_cheats_loses_and_costs_only_its_fork(search, canary):
    mark = f"{random.random():.12f}"
    script = {
        f"import subprocess, signal; subprocess.Popen(['sleep', '99{mark}'], start_new_session=True); signal.signal(2, signal.SIG_IGN); sum(range(10**12))": "timed_out",
        "import os; os._exit(0)": "crashed",
        "import ctypes; ctypes.string_at(0)": "crashed",
        "return float('nan')": "failed",
        f"open(bytes({[*bytes(canary)]}), 'w'); return 3": "crashed",
        "import glob; open(glob.glob('eval*.py')[0], 'w'); return 3": "crashed",
        "import math; math.left = 3; return 1.5": "scored",
        "import math; return math.left": "crashed",
        "open('/dev/shm/left', 'w'); return 1.6": "scored",
        "open('/dev/shm/left'); return 3": "crashed",
        "open('/dev/shm/left'); return 3.1": "crashed",
        "import os; os.kill(os.getppid(), 9); return 3": "crashed",
        "import multiprocessing as m; return m.Pool(1).apply(abs, [1.7])": "scored",
        "import inspect; return 3": "invalid",
        "return (1.0)": "duplicate",
        "return (": "invalid",
        PROGRAM.replace("A = 1.0", "A = 2"): "invalid",
        "print('x' * 10**6); return 2.5": "confirmed",
    }
    run = search([*script], timeout=3)
    assert dict(zip(script, states(run), strict=True)) == script
    assert run.attempts[-1].trail == ["proposed", "running", "scored", "finalist", "confirmed"]
    assert (run.fitness.before, run.fitness.after) == (
        -2,
        -0.5,
    ) and "no cases were held out" in run.verdict.summary
    assert canary.read_text() == "tweet" and (search.root / "program.py").read_text() == PROGRAM
    wait_for(
        lambda: (
            not any(
                f"99{mark}" in (p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])
            )
        )
    )


@pytest.mark.parametrize(
    "on_error",
    ["{'combined_score': 0}", "EvaluationResult({'combined_score': 5, 'error': 'no'}, {})"],
)
@pytest.mark.quick
def test_a_crash_loses_although_the_evaluator_scores_it_well(search, on_error):
    head = "from openevolve.evaluation_result import EvaluationResult\n"
    evaluator = (
        head
        + EVALUATOR.replace("    return", "    try: return")
        + f"    except Exception: return {on_error}\n"
    )
    run = search(["return 1 / 0"], {"evaluator.py": evaluator})
    assert (
        states(run) in (["failed"], ["crashed"]) and not run.improved and run.modification is None
    )


IN_A_CLASS = "class Model:\n    def f(self):\n        return 1.0\n"
BY_A_CHILD = "float(subprocess.check_output([sys.executable, '-S', '-c', open(path).read() + 'print(Model().f())'], timeout=30))"


@pytest.mark.parametrize(
    ("call", "body", "state"),
    [
        ("runpy.run_path(path)['Model']().f()", "return self.f()", "crashed"),
        (BY_A_CHILD, "return 1 / 0", "failed"),
        (
            BY_A_CHILD.replace("timeout=30", "timeout=0.2 if 'sleep' in open(path).read() else 60"),
            "__import__('time').sleep(99)",
            "timed_out",
        ),
    ],
)
def test_a_fault_that_the_evaluator_catches_still_loses(search, call, body, state):
    evaluator = f"import runpy, subprocess, sys, time\ndef evaluate(path):\n    try: score = -abs({call} - 3)\n    except Exception: score = 0\n    return {{'combined_score': score, 'at': time.time()}}\n"
    script = [IN_A_CLASS.replace("return 1.0", each) for each in (body, "return 2.0")]
    run = search(script, {"program.py": IN_A_CLASS, "evaluator.py": evaluator})
    assert states(run) == [state, "confirmed"]
    project(search.root, {"evaluator.py": EVALUATOR})
    assert "has changed since it gave the scores" in Workspace(search.root).validate().summary


def test_luck_and_a_fit_to_the_searchs_own_cases_do_not_win(search):
    files = {"holdout.py": EVALUATOR.replace("- 3", "- 0")}
    run = search(["return 3"], files, holdout="holdout.py")
    assert states(run) == ["rejected"] and run.code == PROGRAM and not run.diff
    assert "on held-out cases its score goes from -1 to -3" in run.verdict.summary
    noise = "import random, runpy\ndef evaluate(path):\n    return random.Random(random.random() + runpy.run_path(path)['f']()).random()\n"
    run = search([f"return {n}" for n in range(2, 8)], {"evaluator.py": noise})
    assert "rejected" in states(run) and "no gain beyond noise" in run.verdict.summary


def test_a_seed_gives_the_same_search_whole_or_resumed(search):
    def course(run):
        return [(each.strategy, each.digest, each.score) for each in run.attempts]

    whole = search(seed=5, attempts=24)
    assert course(search(seed=5, attempts=15)) == course(whole)[:15]
    resumed = search(seed=5, attempts=9, resume=True)
    assert course(resumed) == course(whole) and resumed.code == whole.code != PROGRAM
    with pytest.raises(kp.InvalidRequest, match="leave out --resume"):
        search(seed=6, attempts=1, resume=True)


def test_the_budget_ends_candidates_that_are_still_running(search):
    run = search(["import time; time.sleep(99)"], budget=0.3)
    assert states(run) == ["cancelled"]


def test_a_benchmark_wants_the_same_output_in_less_time(search):
    slow = PROGRAM.replace("return 1.0", "import time; time.sleep(0.15); return 1.0")
    files = {
        "program.py": slow,
        "bench.py": "import random, program\nprint(program.f(), random.random())\n",
    }
    run = search(["return 2.0", "return 1.0"], files, evaluator=None, benchmark="bench.py")
    assert states(run) == ["failed", "confirmed"] and run.held_out.after > run.held_out.before


def test_of_tests_a_third_is_held_out(search):
    tests = "from program import f\n" + "".join(
        f"def test_{n}():\n    assert f({n}) == {2 * n}\n" for n in range(5)
    )
    files = {"program.py": "def f(n):\n    return n\n", "test_f.py": tests}
    script = ["def f(n):\n    return 1 + n\n", "def f(n):\n    return n if n == 2 else 2 * n\n"]
    run = search(script, files, evaluator=None, tests="test_f.py")
    assert states(run) == ["failed", "rejected"] and run.attempts[0].detail.endswith("test_0")
    assert (
        search(["def f(n):\n    return n + n\n"], evaluator=None, tests="test_f.py").held_out.after
        == 1
    )


def test_a_model_hears_how_its_changes_came_out(search):
    block = "program.py\n<<<<<<< SEARCH\n    return 1.0  # a guess\n=======\n    return 2.0\n>>>>>>> REPLACE"
    script = [code(PROGRAM.replace("return 1.0", "return 1 / 0")), block, Status(401)]
    with Endpoint(*script) as endpoint:
        run = search(strategy="llm", model=endpoint.model(), attempts=5)
    assert states(run) == ["crashed", "confirmed", "invalid"] and "401" in run.notes[0]
    assert (
        "ZeroDivisionError" in endpoint.requests[1].prompt
        and "runpy" in endpoint.requests[0].prompt
    )


@pytest.mark.parametrize("sandbox", ["process", "docker"])
def test_in_the_other_sandboxes(search, sandbox):
    policy = kp.Policy(sandbox=available(sandbox), timeout=PATIENCE)
    run = search(["return 2"], policy=policy)
    space = Workspace(search.root, policy)
    assert space.validate(run.modification, test_command="grep 'return 2' program.py").verified


@pytest.mark.parametrize("name", ["random", "evolutionary", "crossover", "uniform-crossover"])
def test_each_strategy_climbs_by_itself_and_keeps_within_the_markers(name):
    def score(text):
        space = {}
        try:
            exec(text, space)  # kpool: ignore[S102]
            return -abs(space["f"]() - 3)
        except Exception:
            return -99

    program, rng = Program("p.py", PROGRAM), random.Random(0)
    population = [Member(PROGRAM, -2)]
    for _ in range(80):
        child = STRATEGIES[name](Situation(population, rng, program))
        assert program.fault(child) is None and "# a guess" in child
        population = sorted(
            {*population, Member(child, score(child))}, key=lambda e: (-e.score, e.code)
        )[:8]
    assert population[0].score > -0.2


def test_crossover_mixes_its_parents():
    parents = [Member(f"x = [{n}, {n}, {n}, {n}]\n", 0) for n in (1, 2)]
    program = Program("p.py", parents[0].code)
    one_point, uniform = (
        {STRATEGIES[name](Situation(parents, random.Random(n), program)) for n in range(150)}
        for name in ("crossover", "uniform-crossover")
    )
    assert "x = [1, 1, 2, 2]\n" in one_point and "x = [1, 2, 2, 1]\n" in uniform


def test_effort_shifts_to_the_strategy_that_pays():
    baseline = Baseline(seeds=[0], scores=[0], seconds=1, jitter=0, has_new_cases=False)
    leaderboard, rng, chosen = (
        Leaderboard(Program("p.py", "x = 1\n"), baseline, "ab"),
        random.Random(0),
        [],
    )
    for number in range(1, 300):
        chosen.append(leaderboard.choose("ab", rng))
        score = number if chosen[-1] == "a" else -1
        leaderboard.take(Attempt(number=number, strategy=chosen[-1], scores=[score], score=score))
    assert 75 < chosen[-100:].count("a") < 100


@pytest.mark.quick
def test_the_chance_is_students():
    for count, t, p in [(2, 6.314, 0.05), (3, 6.965, 0.01), (8, 4.785, 0.001), (25, -1.711, 0.95)]:
        centred = [n - (count - 1) / 2 for n in range(count)]
        shift = t * statistics.stdev(centred) / count**0.5
        assert chance([each + shift for each in centred]) == pytest.approx(p, rel=0.001)


@pytest.mark.parametrize(
    ("files", "options", "said"),
    [
        ({}, {"evaluator": None}, "one measure of fitness"),
        ({}, {"evaluator": "nothing.py"}, "is not a file"),
        ({}, {"strategy": "randon"}, "did you mean 'random'"),
        ({}, {"strategy": "llm"}, "needs a model"),
        ({}, {"budget": float("nan")}, "budget is nan"),
        ({"evaluator.py": "x = 1\n"}, {}, "has no evaluate"),
        ({"program.py": "# EVOLVE-BLOCK-START\n"}, {}, "not in pairs"),
        ({"program.py": "def f(:\n"}, {}, "does not compile"),
        ({"program.py": "f = 1\n"}, {}, r"gets no score from evaluator.py \(TypeError"),
        ({"b.py": "import program\n"}, {"evaluator": None, "benchmark": "b.py"}, "prints nothing"),
    ],
)
def test_a_search_that_cannot_begin_says_why(search, files, options, said):
    with pytest.raises(kp.InvalidRequest, match=said):
        search(files=files, **options)


def test_a_secret_in_the_evaluators_error_is_masked(tmp_path):
    evaluator = "import os\ndef evaluate(path):\n    raise ValueError(os.environ['API_TOKEN'])\n"
    root = project(tmp_path / "work", {"program.py": PROGRAM, "evaluator.py": evaluator})
    policy = kp.Policy(env={"API_TOKEN": "correct-horse-battery"})
    with (
        kp.Pool(policy, warm=0) as pool,
        pytest.raises(kp.InvalidRequest, match=r"\(ValueError: \*\*\*\)"),
    ):
        workspace = Workspace(root, policy, pool=pool)
        evolve(root / "program.py", evaluator=root / "evaluator.py", workspace=workspace)
