"""The manual's examples run, its links lead somewhere, and its reference pages leave nothing out."""

import importlib.util
import re
import shlex
import sys
from pathlib import Path

import pytest
import typer

import neargpu
from neargpu.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# The pages outside the manual, whose links and commands are checked too.
BESIDE = ["CHANGELOG.md", "CONTRIBUTING.md", "tests/README.md", "testbed/README.md"]
BESIDE += [f"benchmarks/{page.name}" for page in sorted(ROOT.glob("benchmarks/*.md"))]
FILES = {**PAGES, **{name: ROOT / name for name in BESIDE}}
COMMANDS = typer.main.get_command(app).commands

# The tests of these folders have the lenders that such pages need, and call `run_examples`.
ELSEWHERE = {
    "kernels.md": "client/kernels",
    "webgpu.md": "worker/engines/webgpu",
    "pool.md": "pool",
    "training.md": "pool",
}


def text_of(page):
    return FILES[page].read_text("utf-8")


def examples_of(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.DOTALL | re.MULTILINE)


def run_examples(page, machine, folder):
    """Return what a page's examples print. One that imports nothing carries on from the one before it."""
    programs, printed = [], ""
    for example in examples_of(page):
        programs.append(example if example.startswith(("import ", "from ")) else f"{programs.pop()}\n{example}")
    assert programs
    for text in programs:
        (script := folder / "example.py").write_text(text, "utf-8")
        program = machine.spawn(sys.executable, script, cwd=folder)
        out, errors = program.communicate()
        assert program.returncode == 0 and "Traceback" not in errors, errors
        printed += out
    return printed


@pytest.fixture(scope="module")
def reader(lasting_machine):
    laptop = lasting_machine("laptop")
    for name in ("den", "attic"):
        laptop.attach_to(lasting_machine(name))
    return laptop


@pytest.mark.parametrize("page", [page for page in PAGES if examples_of(page) and page not in ELSEWHERE])
def test_the_examples_run(page, reader, tmp_path):
    if any("torch" in example for example in examples_of(page)) and not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    run_examples(page, reader, tmp_path)


@pytest.mark.parametrize(("page", "folder"), ELSEWHERE.items())
def test_the_other_examples_are_run_too(page, folder):
    assert any(f'run_examples("{page}"' in test.read_text("utf-8") for test in ROOT.glob(f"tests/{folder}/*.py"))


def anchors(path):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?ms)^```.*?^```", "", path.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", FILES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:\s]*)#?([^):\s]*)\)", re.sub(r"(?ms)^```.*?^```", "", text_of(page))):
        path = FILES[page].parent / target if target else FILES[page]
        assert path.exists() and (not anchor or anchor in anchors(path)), f"{target}#{anchor}"
    assert page in ("README.md", *BESIDE) or f"(docs/{page})" in text_of("README.md")


def test_the_paths_that_the_developers_pages_name_exist():
    text = "".join(map(text_of, ["architecture.md", "CONTRIBUTING.md", "tests/README.md", "testbed/README.md"]))
    for path in re.findall(r"`([a-z_]+/[a-z_/]*(?:\.py)?)`", text):
        assert any(ROOT.glob(path)) or any(any((ROOT / top).rglob(path)) for top in ("app", "tests")), path


@pytest.mark.parametrize("page", FILES)
def test_commands_options_and_scripts_that_are_named_exist(page):
    lines = [line for example in examples_of(page, "sh") for line in example.splitlines()]
    for line in [*lines, *re.findall(r"`([^`]+)`", re.sub(r"(?ms)^```.*?^```", "", text_of(page)))]:
        if re.match(r"neargpu +[a-z]", line):
            _, name, *words = shlex.split(line, comments=True)
            command = getattr(COMMANDS[name], "commands", {}).get(words[0] if words else "", COMMANDS[name])
            known = {option for each in command.params for option in (*each.opts, *each.secondary_opts)}
            theirs = words.index("torchrun") if "torchrun" in words else len(words)  # a command's own options
            assert {word for word in words[:theirs] if word.startswith("--")} <= known, line
            assert all((ROOT / word).exists() for word in words if word.startswith("examples/")), line


def test_the_reference_pages_leave_nothing_out():
    for name in [name for name, command in COMMANDS.items() if not command.hidden]:
        assert re.search(rf"`{name}\b", text_of("commands.md")), name
    for name in {*neargpu.__all__, *neargpu._LAZY}:
        assert re.search(rf"`{name}\b", text_of("api.md")), name


def test_the_api_page_names_all_that_a_user_can_reach(gpu):
    report, pages = gpu.report(), text_of("api.md") + text_of("performance.md")
    assert set(dir(neargpu)) == {*neargpu.__all__, "__version__"}
    for name in dir(gpu):
        assert name.startswith("_") or re.search(rf"`gpu\.{name}\b", text_of("api.md")), name
    for name in dir(report):
        assert name.startswith("_") or re.search(rf"`(report\.)?{name}\b", pages), name
