"""The built wheel, used where there is no checkout."""

import os
import subprocess
import sys
import tomllib
import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.version import Version

from pretrain.formats.run_folder import RunFolder
from tests.ranks import exit_codes, free_port, start_ranks
from tests.support import BIN, ROOT, file_contents, small_flags

pytestmark = pytest.mark.slow


def test_the_wheel_gives_its_recipes_and_templates_to_an_empty_folder(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    (home := tmp_path / "empty").mkdir()

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output(
            [sys.executable, *arguments], cwd=home, env=environment, text=True
        )

    assert python("-c", "import pretrain; print(pretrain.__file__)").startswith(str(site))
    plan = ["plan", "--size", "1b", "--ds_config", "zero3", "--set", "budget.steps=1"]
    assert "ZeRO-3" in python("-m", "pretrain", *plan)
    python("-m", "pretrain", "templates")
    for name in ("slurm", "ds_configs", "sweeps"):
        assert file_contents(home / name) == file_contents(ROOT / name)
    (home / "slurm/site.sh").write_text("mine")
    assert "site.sh is there already" in python("-m", "pretrain", "templates")
    assert (home / "slurm/site.sh").read_text() == "mine"


STOCK = """
import sys
from pretrain.cli.main import main
for line in ("sample run", "eval run nll --count 2", "export run --out a", "report run --out page"):
    assert main(line.split()) == 0, line
"""


def test_a_method_from_a_package_trains_on_two_ranks_and_a_stock_install_reads_it(tmp_path, packed):
    example = ROOT / "examples/capped-mdlm"
    for project, site in ((ROOT, "stock"), (example, "plugin")):
        (wheel,) = WheelBuilder(str(project)).build(directory=str(tmp_path), versions=["standard"])
        install = ["install", "-q", "--no-deps", "--no-index", "--target", tmp_path / site, wheel]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)

    os.environ["PYTHONPATH"] = f"{tmp_path / 'stock'}:{tmp_path / 'plugin'}"
    flags = small_flags(packed, {"budget.steps": 3, "objective.kind": "capped"})
    launcher = [BIN / "deepspeed", "--num_accelerators", "2", "--master_port", str(free_port())]
    command = [*launcher, "stock/pretrain/run.py", *flags, "--out", "run"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert RunFolder(tmp_path / "run").summary()["ranks"] == 2
    command = ["-m", "pretrain", "eval", "run", "repeats", "--count", 4]
    assert exit_codes(start_ranks(2, *command, afresh=True, cwd=tmp_path)) == [0, 0]
    os.environ["PYTHONPATH"] = str(tmp_path / "stock")
    subprocess.run([sys.executable, "-c", STOCK], cwd=tmp_path, check=True)
    assert "repeated stderr" in (tmp_path / "page/tables/repeats.csv").read_text()


def test_help_imports_nothing_heavy():
    script = (
        "import sys, pretrain.cli.main as a, data_pipeline.cli as b;"
        "a.build_parser(); b.build_parser();"
        "print(sorted({'torch', 'numpy', 'pyarrow', 'pydantic'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "[]\n"


def test_each_lower_bound_is_a_version_that_the_tests_have_passed_at():
    def lowest(lines):
        return {
            requirement.name: min(Version(clause.version) for clause in requirement.specifier)
            for requirement in map(Requirement, lines)
        }

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = lowest([*project["dependencies"], *extras["downstream"], *extras["mauve"]])
    assert declared == lowest((ROOT / "constraints-lowest.txt").read_text().splitlines()[1:])
