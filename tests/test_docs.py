import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    text, names = page.read_text(encoding="utf-8"), {}
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8")) if anchor else [""]
        assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]
    for package, sign in (("pyosys", r"multipliers.cost\(|integerize\("), ("transformers", "import.*transformers")):
        if re.search(sign, text):
            pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, names)


@pytest.mark.skipif(not shutil.which("iverilog"), reason="needs Icarus Verilog")
def test_the_hardware_page_leads_to_a_passing_bench(tmp_path):
    commands = "".join(re.findall(r"```bash\n(.*?)```", (ROOT / "docs/hardware.md").read_text("utf-8"), re.DOTALL))
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(["sh", "-ec", commands], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.count("PASS") == 5, result.stdout + result.stderr
