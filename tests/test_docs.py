import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from amnn.deploy.integer.steps import Step

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
NEEDED_PACKAGES = {
    "pyosys": r"multipliers.cost\(|integerize\(|amnn-lut cost mine",
    **{package: f"import.*{package}" for package in ("transformers", "lightning", "peft")},
}


def run_commands(page, folder):
    commands = "".join(re.findall(r"```bash\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(["sh", "-ec", commands], cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    text, names = page.read_text(encoding="utf-8"), {}
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8")) if anchor else [""]
        assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]
    for package, sign in NEEDED_PACKAGES.items():
        if re.search(sign, text):
            pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    if page.name == "walkthrough.md":
        printed = run_commands(page, tmp_path)
        assert all(line in printed for line in ("uint5 x uint5", "in a unit", "exact multiplier instead", "fixed"))
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, names)


@pytest.mark.skipif(not shutil.which("iverilog"), reason="needs Icarus Verilog")
def test_the_hardware_page_leads_to_a_passing_bench(tmp_path):
    assert run_commands(ROOT / "docs/hardware.md", tmp_path).count("PASS") == 5


def test_every_kind_of_step_is_documented_with_its_fields():
    rows = (ROOT / "docs/hardware.md").read_text("utf-8").splitlines()
    for step in Step.__subclasses__():
        (row,) = (row for row in rows if row.startswith(f"| `{step.kind}` |"))
        assert all(f"`{field}`" in row for field in inspect.get_annotations(step)), step.kind
