"""The manual's code runs, and its links lead somewhere."""

import doctest
import re
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import torch

import modtrain as mx
from tests.photos import write_photos

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES += ROOT.glob("examples/**/README.md")


def blocks():
    for page in PAGES:
        for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)):
            marks = [pytest.mark.dali] if re.search(r"(nvidia|mx)\.dali", code) else []
            marks += [pytest.mark.jax] if re.search(r"\b(import|from) (jax|flax)", code) else []
            if re.search(r"\bimport (timm|transformers|torchmetrics)", code):
                marks += [pytest.mark.model_zoo]
            yield pytest.param(code, marks=marks, id=f"{page.relative_to(ROOT)}-{number}")


def docstrings():
    names = (ROOT / "tests" / "public_names.txt").read_text().split()
    public = {reduce(getattr, name.split("."), mx) for name in names if "LastBatch" not in name}
    texts = {v.__name__: v.__doc__ for v in public if callable(v) and ">>>" in (v.__doc__ or "")}
    for name, text in sorted(texts.items()):
        scope = {"mx": mx, "np": np, "torch": torch}
        example = doctest.DocTestParser().get_doctest(text, scope, name, None, None)
        yield pytest.param(example, marks=[pytest.mark.dali] * ("mx.dali" in text), id=name)


def enter(folder, monkeypatch, code):
    monkeypatch.chdir(folder)
    for part in ("train", "val") if "photos/" in code else ():
        write_photos(folder / "photos" / part, {"cat": 4, "dog": 4})


@pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")
@pytest.mark.parametrize("code", list(blocks()))
def test_each_example_runs(code, tmp_path, monkeypatch):
    enter(tmp_path, monkeypatch, code)
    exec(code, {"__name__": "__main__"})


@pytest.mark.parametrize("example", list(docstrings()))
def test_each_docstrings_example_gives_what_it_says(example, tmp_path, monkeypatch):
    enter(tmp_path, monkeypatch, example.docstring)
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0


def test_the_site_has_every_page():
    index = (ROOT / "docs" / "index.md").read_text().split()
    assert {page.stem for page in ROOT.glob("docs/*.md")} - set(index) == {"index"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
