"""The manual's code runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES += ROOT.glob("examples/**/README.md")


def blocks():
    for page in PAGES:
        for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)):
            marks = [pytest.mark.dali] if "nvidia.dali" in code else []
            marks += [pytest.mark.jax] if re.search(r"\b(import|from) (jax|flax)", code) else []
            if re.search(r"\bimport (transformers|torchmetrics)", code):
                marks += [pytest.mark.model_zoo]
            yield pytest.param(code, marks=marks, id=f"{page.relative_to(ROOT)}-{number}")


@pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")
@pytest.mark.parametrize("code", list(blocks()))
def test_each_example_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code, {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
