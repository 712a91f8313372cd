"""Build the API reference from the docstrings of the public names, with pdoc."""

import argparse
import inspect
import re
import textwrap
from pathlib import Path
from types import ModuleType

import pdoc
import pdoc.render

import nkilib
from nkilib.sim.function import KernelFunction
from validation.api import surface


def _page(module: ModuleType) -> pdoc.doc.Module:
    # pdoc would show a kernel as a variable, without its signature and docstring.
    shown = ModuleType(module.__name__)
    for name, value in vars(module).items():
        setattr(shown, name, value.func if isinstance(value, KernelFunction) else value)
    page = pdoc.doc.Module(shown)
    _describe_fields(page)
    return page


def _describe_fields(namespace: pdoc.doc.Namespace) -> None:
    """Fields and enum members are described by the comments at the ends of their lines."""
    for owner in namespace.members.values():
        if isinstance(owner, pdoc.doc.Class) and owner.obj.__module__.startswith("nkilib."):
            source = textwrap.dedent(inspect.getsource(owner.obj))
            comments = dict(re.findall(r"^    (\w+)(?::| =).*?  # (.*)", source, re.MULTILINE))
            for name, member in owner.members.items():
                if not member.docstring or member.docstring.startswith("Alias for field"):
                    member.docstring = comments.get(name, "")
            _describe_fields(owner)


def build(folder: Path) -> None:
    # nkilib.sim.isa is `nki.isa`, which AWS's manual documents.
    modules = [each for each in surface.public_modules() if each.__name__ != "nkilib.sim.isa"]
    pages = {module.__name__: _page(module) for module in modules}
    pdoc.render.configure(
        docformat="google", show_source=False, footer_text=f"swa-fused-nki {nkilib.__version__}"
    )
    files = {
        f"{name.replace('.', '/')}.html": pdoc.render.html_module(page, pages)
        for name, page in pages.items()
    }
    files["index.html"] = pdoc.render.html_index(pages)
    files["search.js"] = pdoc.render.search_index(pages)
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("build/api"))
    folder = parser.parse_args().folder
    build(folder)
    print(f"Wrote {folder / 'index.html'}")
