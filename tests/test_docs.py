"""The manual is true: its Python runs, its commands parse, and its names, arguments and links exist."""

import argparse
import ast
import inspect
import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import accel
import accel_backends
from accel.cli import main
from engines import skip_unless_fsdp2_runs
from support import ROOT

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "examples" / "gallery" / "README.md"]
PAGES += ROOT.glob("CONTRIBUTING.md")
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
BLOCKS = [
    (page, language, textwrap.dedent(code)) for page in PAGES for language, code in FENCE.findall(page.read_text())
]
PROSE = {page: FENCE.sub("", page.read_text()) for page in PAGES}
MODULES = (accel, accel.nn, accel.data, accel.hf)


def blocks(*languages):
    found = [(page, code) for page, language, code in BLOCKS if language in languages]
    return [pytest.param(page, code, id=f"{page.stem}-{number}") for number, (page, code) in enumerate(found)]


def test_every_block_is_of_a_kind_that_is_checked_here_or_is_output():
    assert 2 * len(BLOCKS) == sum(page.read_text().count("```") for page in PAGES)
    assert {language for _, language, _ in BLOCKS} <= {"python", "sh", "toml", "yaml", "text", "json", "diff"}


@pytest.mark.accel("cpu", "npu")
@pytest.mark.parametrize(("page", "code"), blocks("python"))
def test_python_runs(page, code, tmp_path, monkeypatch):
    if re.search(r'^ *"fsdp2",', code, re.MULTILINE):
        skip_unless_fsdp2_runs()
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    exec(compile(code, page.name, "exec"), names)
    for name in filter(re.compile("test_").match, names):
        names[name]()


def test_the_markers_example_is_collected_for_each_backend_and_number_of_ranks(pytester):
    (code,) = [code for page, language, code in BLOCKS if page.stem == "testing" and language == "python"]
    assert len(pytester.getitems(code)) == 4 * 2


@pytest.mark.parametrize(("page", "code"), blocks("toml"))
def test_toml_parses(page, code):
    assert tomllib.loads(code)


@pytest.mark.parametrize(("page", "code"), blocks("yaml"))
def test_yaml_parses(page, code):
    assert pytest.importorskip("yaml").safe_load(code)


class Parsed(BaseException):
    """Stops a command as soon as its own parser has accepted the arguments."""


def parse_only(command):
    def parse_and_stop(parser, *arguments):
        parse_args(parser, *arguments)
        raise Parsed

    parse_args = argparse.ArgumentParser.parse_args
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Parsed):
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        command(patch)


def check_script(page, script, arguments):
    folders = (ROOT, page.parent, ROOT / "examples" / page.stem)
    path = next((folder / script for folder in folders if (folder / script).is_file()), None)
    if path is None:
        assert script == "train.py", f"{script} does not exist, and only train.py stands for the reader's own"
        return
    source = path.read_text()
    body = ast.parse(source).body
    parsers = [node for node in body if getattr(node, "name", "") == "parse_arguments"]
    if not parsers:
        assert [word for word in arguments if f'"{word}"' not in source] == []
        return
    names = {"argparse": argparse, "Path": Path}  # The script's other imports take seconds.
    tables = [node for node in body if isinstance(node, ast.Assign) and isinstance(node.value, ast.Dict)]  # Of choices.
    exec(compile(ast.Module([*tables, *parsers], []), script, "exec"), names)
    parse_only(lambda patch: (patch.setattr(sys, "argv", [script, *arguments]), names["parse_arguments"]()))


def check_command(page, words):
    match words:
        case []:
            pass
        case ["export", *rest]:
            check_command(page, rest)
        case [setting, *rest] if re.match(r"[A-Z_]+=", setting):
            variable = setting.partition("=")[0]
            sources = [*(ROOT / "accel").rglob("*.py"), *(ROOT / "backends").rglob("*.py")]
            assert any(f'"{variable}"' in source.read_text() for source in sources), f"nothing reads {variable}"
            check_command(page, rest)
        case ["accel", *arguments] | ["python", "-m", "accel", *arguments]:
            parse_only(lambda _: main(arguments))
        case ["python", script, *arguments]:
            check_script(page, script, arguments)
        case ["torchrun", *arguments]:
            from torch.distributed.run import parse_args

            found = parse_args(arguments)
            check_command(page, ["python", *["-m"] * found.module, found.training_script, *found.training_script_args])
        case ["pytest" | ".venv/bin/pytest", *arguments]:
            for file, _, test in (word.partition("::") for word in arguments if word.startswith("tests")):
                assert (ROOT / file).exists(), f"{file} does not exist"
                assert not test or f"def {test.partition('[')[0]}(" in (ROOT / file).read_text(), f"no {test}"
        case ["." | "source", ".venv/bin/activate"] | [".ci/run"]:
            pass
        case [script, *_] if script.startswith("scripts/"):
            assert os.access(ROOT / script, os.X_OK), f"{script} cannot be run"
        case ["make", *targets]:
            subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True, timeout=60)
        case ["pip", "install", target]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            name, *extras = re.findall(r"[^\[\],]+", target)
            assert name in (".", project["name"]) and set(extras) <= set(project["optional-dependencies"])
        case _:
            pytest.fail(f"This test does not know how to check `{shlex.join(words)}`.")


@pytest.mark.parametrize(("page", "code"), blocks("sh"))
def test_commands_are_accepted(page, code):
    for line in code.replace("\\\n", " ").splitlines():
        check_command(page, shlex.split(line, comments=True))


@pytest.mark.parametrize(
    "line",
    [
        "accel doctor --jsn",
        "torchrun --nproc-per-node 2 examples/train_gpt.py --zero4",
        "python examples/missing.py",
        "ACCEL_SIMULATED=npu python train.py",
        "make tset",
        "pytest tests/test_missing.py",
        "pytest tests/test_docs.py::test_missing",
        "pip install .[huggingface]",
    ],
)
def test_a_wrong_command_would_be_noticed(line):
    with pytest.raises((AssertionError, SystemExit, subprocess.CalledProcessError)):
        check_command(PAGES[0], shlex.split(line))


def test_every_exported_name_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for module in MODULES for name in module.__all__ if not re.search(rf"\b{name}\b", text)] == []


def test_the_page_on_what_is_public_lists_the_names_for_plugins():
    assert [name for name in accel_backends.__all__ if f"`{name}`" not in PROSE[ROOT / "docs" / "api.md"]] == []


def test_documented_paths_exist():
    path = re.compile(r"`((?:accel|backends|benchmarks|docker|docs|examples|scripts|tests)/[\w./-]*)`")
    named = {(page.name, found) for page, text in PROSE.items() for found in path.findall(text)}
    assert named
    assert sorted(entry for entry in named if not (ROOT / entry[1]).exists()) == []


def test_documented_keywords_exist():
    exported = {name: module for module in MODULES for name in module.__all__}
    spans = [span for text in PROSE.values() for span in re.findall(r"`([^`]+)`", text)]
    calls = [call for span in spans for call in re.findall(r"^(?:with )?(?:accel\.(?:\w+\.)?)?(\w+)\((.*)\)", span)]
    documented = {
        (name, keyword) for name, text in calls if name in exported for keyword in re.findall(r"(\w+)=", text)
    }
    assert len(documented) > 30
    for name, keyword in sorted(documented):
        signature = inspect.signature(getattr(exported[name], name))
        assert keyword in signature.parameters or "**" in str(signature), f"{name} has no {keyword}"


def test_links_lead_somewhere():
    links = [(page, *link) for page, text in PROSE.items() for link in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", text)]
    assert links
    for page, file, anchor in links:
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), f"{page.name} links to {file}"
        if anchor:
            headings = re.findall(r"^#+ (.*)", PROSE[target].lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{page.name} links to {file}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name})" not in PROSE[PAGES[0]]] == []
