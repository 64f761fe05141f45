"""The rules of docs/architecture.md that import-linter cannot check."""

import ast
import functools

import pytest
from radon.complexity import add_inner_blocks, cc_rank, cc_visit_ast
from radon.visitors import Function

from source_tree import PACKAGES, ROOT, public_modules, trees

pytestmark = pytest.mark.quick

UPPER = [*PACKAGES][1:]
OF_PYTHON = {"_exit", "_replace", "_asdict", "_fields"}  # os._exit, and named tuples


def imported_names(tree):
    """Each dotted name that a file imports, or reaches through an imported name, with its line."""
    bound = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                bound[alias.asname or top] = alias.name if alias.asname else top
                yield node.lineno, alias.name
        elif isinstance(node, ast.ImportFrom) and not node.level:
            for alias in node.names:
                bound[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                yield node.lineno, f"{node.module}.{alias.name}"
    for node in ast.walk(tree):
        members, first = [], node
        while isinstance(first, ast.Attribute):
            members, first = [first.attr, *members], first.value
        if members and isinstance(first, ast.Name) and first.id in bound:
            yield node.lineno, ".".join([bound[first.id], *members])


def is_public(dotted):
    """Whether it is a public module, a name in the `__all__` of one, or a member of that name."""
    modules = [each for each in public_modules() if f"{dotted}.".startswith(f"{each}.")]
    module = max(modules, key=len)
    name = dotted.removeprefix(module).lstrip(".").partition(".")[0]
    return not name or name in public_modules()[module] or name.startswith("__")


def private_imports(tree, package):
    others = PACKAGES.keys() - {package}
    found = (each for each in imported_names(tree) if each[1].partition(".")[0] in others)
    return {(line, name) for line, name in found if not is_public(name)}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@functools.cache
def members_defined(package):
    return {name for tree in trees(package).values() for name in members_in(tree)}


def members_in(tree):
    """The names that a file's classes define in their bodies, or set on `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_own(node):
            yield node.attr
        for member in node.body if isinstance(node, ast.ClassDef) else ():
            if isinstance(member, ast.Assign):
                yield from map(ast.unparse, member.targets)
            elif isinstance(member, ast.AnnAssign):
                yield ast.unparse(member.target)
            elif isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
                yield member.name


def is_own(attribute):
    return isinstance(attribute.value, ast.Name) and attribute.value.id in ("self", "cls")


def private_members_used(tree):
    for node in ast.walk(tree):
        match node:
            case (
                ast.Attribute(attr=name)
                | ast.Call(
                    func=ast.Name(id="getattr" | "hasattr" | "setattr"),
                    args=[_, ast.Constant(value=str(name)), *_],
                )
            ) if is_private(name):
                yield node.lineno, name


@pytest.mark.parametrize("package", UPPER)
def test_the_upper_packages_import_only_public_names(package):
    found = [
        f"{path.relative_to(ROOT)}:{line}: {name}"
        for path, tree in trees(package).items()
        for line, name in sorted(private_imports(tree, package))
    ]
    assert not found, "these are in no `__all__`:\n" + "\n".join(found)


@pytest.mark.parametrize("package", UPPER)
def test_the_upper_packages_use_no_private_member_of_another(package):
    """Types are not known here, so a name that the package also defines counts as its own."""
    lower = map(members_defined, [*PACKAGES][: [*PACKAGES].index(package)])
    foreign = set.union(*lower) - members_defined(package) - OF_PYTHON
    found = [
        f"{path.relative_to(ROOT)}:{line}: {name}"
        for path, tree in trees(package).items()
        for line, name in private_members_used(tree)
        if name in foreign
    ]
    assert not found, "these belong to another package:\n" + "\n".join(found)


@pytest.mark.parametrize(
    ("code", "allowed"),
    [
        ("from kernel_pool import Policy, sdk; sdk.trial; Policy.model_validate", True),
        ("import kernel_pool.hooks; kernel_pool.hooks.Cell", True),
        ("from kernel_pool.policy import Policy", False),
        ("from kernel_pool import machine", False),
        ("from kernel_pool import sdk; sdk.sessions", False),
        ("import kernel_pool as kp; kp.pool.pool", False),
        ("def later():\n    import kernel_pool_analysis.magics", False),
    ],
)
def test_the_check_of_imports_sees_each_way_to_import(code, allowed):
    assert (not private_imports(ast.parse(code), "kernel_pool_extensions")) == allowed


def test_the_core_has_few_loose_files():
    loose = sorted(path.name for path in PACKAGES["kernel_pool"].glob("*.py"))
    assert len(loose) <= 14, f"put some of these in the folder for their job: {loose}"


def test_no_function_is_above_grade_c():
    found = {
        f"{path.relative_to(ROOT)}:{block.lineno}: {block.name} ({block.complexity})"
        for package in PACKAGES
        for path, tree in trees(package).items()
        for block in add_inner_blocks(cc_visit_ast(tree))
        if isinstance(block, Function) and cc_rank(block.complexity) > "C"
    }
    assert not found, "split these, to a complexity of at most 20:\n" + "\n".join(sorted(found))


def test_make_check_runs_some_tests_of_every_folder():
    files = [*ROOT.glob("tests/*/test_*.py")]
    covered = {path.parent for path in files if "mark.quick" in path.read_text()}
    uncovered = sorted({path.parent.name for path in files if path.parent not in covered})
    assert not uncovered, "mark a cheap test of each of these with @pytest.mark.quick"
