"""`stretto schedule`, on the attention kernels and on loops that a user describes."""

import re
import sys
from pathlib import Path

import pytest

from stretto._cli import main
from stretto._schedule.kernels import Kernel

pytest.importorskip("ortools")

from stretto._cli import schedule

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/gemm_loop.toml"
ONE = '[[operations]]\nname = "a"\n'
TWO = ONE + '[[operations]]\nname = "b"\n'


def run(capsys, *arguments):
    status = main(["schedule", *map(str, arguments)])
    printed = capsys.readouterr()
    assert (status, bool(printed.out)) == ((2, False) if printed.err else (0, True))
    return printed.out or printed.err


def test_the_output_in_the_docs_is_the_commands(capsys):
    command, shown = re.search(
        r"\$ stretto schedule (.*?)\n(.*?)```", (ROOT / "docs/schedules.md").read_text(), re.S
    ).groups()
    assert run(capsys, *command.split()) == shown


def test_a_table_of_the_library_is_drawn_with_its_predicted_cycles(capsys):
    printed = run(capsys, "backward:192/128:light", "--table", "serial")
    assert "(values)" in printed and "(keys)" in printed
    assert " ".join(printed.split()).count(Kernel("backward", "192/128").tables("serial")[1].body) == 1


def test_a_users_loop(capsys):
    printed = run(capsys, EXAMPLE)
    assert "takes 512 cycles an iteration in the model, and 480 cycles were proved impossible" in printed
    # The groups keep the tensor cores busy by turns.
    first, second = re.findall(r"^tensor, by group \d +\|(.*)\|", printed, re.MULTILINE)
    assert len(first) == 16 and all({a, b} == {"C", "."} for a, b in zip(first, second, strict=True))
    assert "more registers" in run(capsys, EXAMPLE, "--registers", 100)


def test_all_writes_the_header(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "KERNELS", [Kernel("forward", "128")])
    printed = run(capsys, "all", "--output", tmp_path / "tables.hpp")
    predicted, spilled, _ = printed.splitlines()[2].rsplit("|", 2)
    without_measured = re.sub(r" / \d+", "", (ROOT / "docs/schedules.md").read_text())
    assert predicted in without_measured and int(spilled) == 0
    committed = (ROOT / "src/cuda/attention/solved_tables.hpp").read_text()
    written = (tmp_path / "tables.hpp").read_text()
    assert "forward:128:none" in written and all(line in committed for line in written.splitlines())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot be read"),
        ("[units", "is not TOML"),
        (ONE.encode("utf-16"), "is not TOML in UTF-8"),
        ("", r"needs 1 to 62 \[\[operations\]\], and has 0"),
        ("operation = []", "unknown key 'operation'. Did you mean 'operations'?"),
        ("[operations]", r"each written as \[\[operations\]\]"),
        ("operations = [1]", "must be a table"),
        ("[[operations]]", "number 1 needs `name`"),
        (ONE * 2, "Two operations are named 'a'"),
        (ONE + "cycles = -1", "'a' needs `cycles` to be a whole number from 0 to 1000000, not -1"),
        (ONE + "latency = true", "needs `latency` to be a whole number"),
        (ONE + "async = 1", "needs `async` to be true or false"),
        (ONE + "units = {tensor = 1}", "unknown unit 'tensor'. Choose from: none is declared"),
        (ONE + 'reads = "x"', "needs `reads` to be a list of names"),
        (ONE + "writes = [[1]]", "unknown buffer"),
        (ONE + 'roles = ["loader"]', "unknown role 'loader'"),
        ("tick = 0\n" + ONE, "needs `tick`"),
        ("[roles]\nwide = {groups = 9}\n" + ONE, "from 1 to 8"),
        (TWO + '[[edges]]\nfrom = "b"\nto = "a"', "points backward"),
        (TWO + '[[edges]]\nfrom = "a"\nto = "c"', "unknown operation 'c'"),
        (
            "[roles]\na = {}\nb = {}\n" + "".join(ONE.replace('"a"', f'"a{n}"') for n in range(9)),
            "in 512 ways",
        ),
    ],
)
def test_a_bad_file_is_named_with_what_is_wrong(capsys, tmp_path, text, message):
    path = tmp_path / "loop.toml"
    if text is not None:
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    printed = run(capsys, path)
    assert str(path) in printed and re.search(message, printed), printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["forward:100"], "There is no kernel 'forward:100'"),
        (["backward:64", "--groups", "3"], "--groups is for the forward pass"),
        (["all", "--registers", "3"], "--registers does not apply here"),
        (["all", "--output", "/no/such/folder/tables.hpp"], "cannot be written"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    assert message in run(capsys, *arguments)


def test_without_ortools_the_command_says_what_to_install(capsys, monkeypatch):
    for name in ("_cli.schedule", "_schedule.generate", "_schedule.search", "_schedule.model"):
        monkeypatch.delitem(sys.modules, f"stretto.{name}")
    monkeypatch.setitem(sys.modules, "ortools.sat.python", None)
    assert "pip install ortools" in run(capsys, "forward:64")
