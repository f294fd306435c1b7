"""Access to the files in `kbvqa_hf/templates`."""

from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

TEMPLATE_DIRECTORY = Path(__file__).parent.parent / "templates"
"""Cards pass a file of this directory to huggingface_hub's `from_template`."""


@cache
def get_template_environment() -> Environment:
    """Return the Jinja environment of the package's templates. Values are escaped in `.html` files."""
    return Environment(
        loader=PackageLoader("kbvqa_hf"),
        autoescape=select_autoescape(),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def render_template(name: str, /, **values: object) -> str:
    return get_template_environment().get_template(name).render(values)
