"""Every code block of the README and of docs/ runs as a doctest.

A page's blocks share one namespace, which starts empty, and a temporary working directory.
"""

import doctest
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import tensorreplay

ROOT = Path(__file__).resolve().parents[1]
PAGES = ["README.md", *sorted(p.relative_to(ROOT).as_posix() for p in ROOT.glob("docs/**/*.md"))]
NOT_PYTHON = ("sh", "console", "text", "json", "toml", "yaml")
LOOKS_LIKE_PYTHON = re.compile(r"^\s*(>>> |import \w+( as \w+)?$|from [\w.]+ import )", re.M)
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def examples_of(markdown):
    """Return a page's examples. Raises ValueError for Python code that would not run."""
    examples = []
    for block in MarkdownIt().parse(markdown):
        if block.type not in ("fence", "code_block"):
            continue
        language, line = block.info.strip(), block.map[0] + 1
        if language in NOT_PYTHON and not LOOKS_LIKE_PYTHON.search(block.content):
            continue
        if language != "pycon":
            raise ValueError(f"line {line}: fence Python as pycon, and the rest as {NOT_PYTHON}")
        for part in doctest.DocTestParser().parse(block.content):
            if isinstance(part, str):
                if part.strip():
                    raise ValueError(f"line {line}: {part.strip()!r} follows no >>> prompt")
            elif part.options.get(doctest.SKIP):
                raise ValueError(f"line {line}: every example must run, so none may be skipped")
            else:
                part.lineno += line
                examples.append(part)
    return examples


def failures_of(markdown, name):
    test = doctest.DocTest(examples_of(markdown), {"__name__": "__main__"}, name, name, 0, None)
    report = []
    doctest.DocTestRunner(verbose=False, optionflags=FLAGS).run(test, out=report.append)
    return "".join(report)


@pytest.mark.parametrize("page", PAGES)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if failures := failures_of((ROOT / page).read_text(encoding="utf-8"), page):
        pytest.fail(failures, pytrace=False)


def test_the_site_has_the_quick_start_of_the_readme():
    readme, index = (
        [(each.source, each.want) for each in examples_of((ROOT / page).read_text("utf-8"))]
        for page in ("README.md", "docs/index.md")
    )
    assert readme and readme == index


def test_every_public_name_is_in_a_guide():
    lists = ("api.md", "architecture.md", "checkpoint-format.md")
    guides = [page.read_text("utf-8") for page in ROOT.glob("docs/*.md") if page.name not in lists]
    words = {w for text in guides for w in re.findall(r"\w+", text.split("<!-- parity -->")[0])}
    assert not set(tensorreplay.__all__) - words


def test_blocks_share_names_and_a_wrong_output_is_reported_with_its_line():
    page = "```pycon\n>>> x = 1\n```\n\n```sh\nls\n```\n\n- ```pycon\n  >>> x + 1\n  {}\n  ```\n"
    assert failures_of(page.format(2), "page.md") == ""
    assert 'File "page.md", line 10' in failures_of(page.format(3), "page.md")


@pytest.mark.parametrize(
    "page",
    [
        "```python\nx = 1\n```",
        "~~~py\n>>> x = 1\n~~~",
        "```\nx = 1\n```",
        "Text.\n\n    x = 1",
        "```text\nimport torch\n```",
        "```pycon\nx = 1\n```",
        "```pycon\n>>> x = 1\n\ny = 2\n```",
        "```pycon\n>>> x  # doctest: +SKIP\n```",
    ],
)
def test_python_that_would_not_run_is_refused(page):
    with pytest.raises(ValueError, match=r"line \d"):
        examples_of(page)
