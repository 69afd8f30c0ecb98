"""The MkDocs hook: it adds the pages that live outside docs/, and fills in each `{{ table ARGUMENT }}`."""

import re
import runpy
from pathlib import Path

from mkdocs.structure.files import File

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
TABLES = runpy.run_path(str(HERE / "tables.py"))["TABLES"]
TABLES |= runpy.run_path(str(HERE / "scores.py"))["TABLES"]
TABLES["error_codes"] = runpy.run_path(str(HERE / "error_codes.py"))["error_codes"]


def examples_page() -> str:
    sections = ["# Examples", "These are the files in the repository's `examples/` folder."]
    for file in sorted((ROOT / "examples").glob("*.py")):
        sections += [f"## {file.name}", f"```python\n{file.read_text()}```"]
    return "\n\n".join(sections)


def on_files(files, config):
    pages = {
        "index.md": (ROOT / "README.md").read_text().replace("](docs/", "]("),
        "changelog.md": (ROOT / "CHANGELOG.md").read_text().replace("](docs/", "]("),
        "examples.md": examples_page(),
    }
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown, **_):
    # Pages link to the repository's files, so that the links also work where the Markdown is read as it is.
    markdown = re.sub(r"\]\((?:\.\./)?CHANGELOG\.md", "](changelog.md", markdown)
    markdown = re.sub(r"\]\(\.\./examples/(\w+)\.py\)", r"](examples.md#\1py)", markdown)
    return re.sub(r"(?m)^{{ (\w+)(.*) }}$", lambda match: TABLES[match[1]](*match[2].split()), markdown)
