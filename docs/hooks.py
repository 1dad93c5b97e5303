"""MkDocs hooks that let the same Markdown serve in the repository and as a site that works offline.

Formulas become MathML while the site is built. Files outside docs/ that a page links to, such as
the examples, are brought into the site under repository/. The API reference leaves out the private
fields of dataclasses.
"""

import html
import re
from pathlib import Path
from typing import Any

import griffe
from latex2mathml.converter import convert
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parent.parent
OUTWARD_LINK = re.compile(r"\]\(\.\./([^)#]+)")
IMAGE = re.compile(r"!\[[^]]*\]\(([^)]+)\)")
FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


class HidePrivateFields(griffe.Extension):
    """A dataclass's signature is made from its fields, and `filters` does not reach into it."""

    def on_class_members(self, *, cls: griffe.Class, **unused: Any) -> None:
        for name, member in list(cls.members.items()):
            # A lone underscore marks where the keyword-only fields begin.
            if member.is_attribute and name.startswith("_") and name != "_":
                cls.del_member(name)


def place_in_site(path: str) -> str:
    return f"repository/{path}.md" if path.endswith(".py") else f"repository/{path}"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = files.documentation_pages()
    linked = {path for page in pages for path in OUTWARD_LINK.findall(page.content_string)}
    for path in [path for path in linked if path.endswith(".md") and (ROOT / path).is_file()]:
        images = IMAGE.findall((ROOT / path).read_text(encoding="utf-8"))
        linked.update((Path(path).parent / image).as_posix() for image in images)
    # A link to a missing file is left for MkDocs to report.
    for path in sorted(path for path in linked if (ROOT / path).is_file()):
        content = (ROOT / path).read_bytes()
        if path.endswith(".py"):
            content = b"# %b\n\n```python\n%b```\n" % (path.encode(), content)
        files.append(File.generated(config, place_in_site(path), content=content))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    if page.file.src_uri.startswith("repository/"):
        # Such a page lies one folder deeper here, and the manual is the site's root.
        return markdown.replace("../docs/", "../../").replace("](docs/", "](../")
    return OUTWARD_LINK.sub(lambda link: f"]({place_in_site(link[1])}", markdown)


def on_page_content(content: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    def render(formula: re.Match[str]) -> str:
        is_block = formula[1] == "div"
        mathml = convert(html.unescape(formula[2]), display="block" if is_block else "inline")
        # As an identifier, it would run into its argument.
        mathml = mathml.replace("<mi>log</mi>", '<mo lspace="0.17em" rspace="0.17em">log</mo>')
        return f"<p>{mathml}</p>" if is_block else mathml

    return FORMULA.sub(render, content)
