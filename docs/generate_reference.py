"""Write the reference pages from the code. `make docs` runs this, and a test fails if a page is out of date."""

import annotationlib
import argparse
import ast
import inspect
import re
from dataclasses import MISSING, fields, is_dataclass
from importlib import import_module
from itertools import pairwise
from pathlib import Path

import kbvqa_hf
from kbvqa_hf import configuration
from kbvqa_hf.cli.main import COMMANDS
from kbvqa_hf.modeling.loading import SHIPPED_CHECKPOINT
from kbvqa_hf.pipelines.options import Options
from kbvqa_hf.processing.stored_settings import load_stored_settings

NOTICE = "<!-- `make docs` generates this page from the code. -->"
METHODS = {
    "KBVQAPipeline": ["__call__", "replace", "save_pretrained", "push_to_hub", "get_reference_image", "provenance"],
    "KBVQAProcessor": [
        "__call__",
        "describe",
        "encode",
        "add_markers",
        "from_pretrained",
        "save_pretrained",
        "push_to_hub",
    ],
}
SUBMODULE_FUNCTIONS = [
    "data.sources.open_questions", "data.benchmarks.read_benchmark", "data.build.build", "experiments.predict.predict",
    "experiments.train.prepare", "experiments.train.train", "modeling.training.trainer.training_arguments",
]  # fmt: skip
SETTING_GROUPS = {
    "Vision": configuration.VisionConfig,
    "Prompt": configuration.PromptConfig,
    "Answer": configuration.AnswerConfig,
    "Retrieval": configuration.RetrievalConfig,
}


def format_rows(rows):
    header, *body = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in rows)
    return "\n".join([f"| {header} |", "|---" * len(rows[0]) + "|", *(f"| {line} |" for line in body)])


def read_field_docs(cls):
    """Return the string under each annotated field of `cls`."""
    statements = ast.parse(inspect.getsource(cls)).body[0].body
    return {
        field.target.id: " ".join(doc.value.value.split())
        for field, doc in pairwise(statements)
        if isinstance(field, ast.AnnAssign) and isinstance(doc, ast.Expr) and isinstance(doc.value, ast.Constant)
    }


def format_value(value):
    if isinstance(value, dict):
        return "fitted" if value else "none"
    text = repr(list(value) if isinstance(value, tuple) else value).replace("'", '"')
    return f"`{text}`" if len(text) < 64 else "a sentence"


def format_fields(cls, shipped=None):
    docs, rows = read_field_docs(cls), [["Name", "Default", *(["Shipped checkpoint"] if shipped else []), "Meaning"]]
    for field in fields(cls):
        default = format_value(field.default_factory() if field.default is MISSING else field.default)
        value = format_value(shipped[field.name]) if shipped and field.name in shipped else default
        shipped_cells = [value if value != default else ""] if shipped else []
        rows.append([f"`{field.name}`", default, *shipped_cells, docs.get(field.name, "")])
    return format_rows(rows)


def format_docstring(member):
    """Convert a Google-style docstring to Markdown."""
    text, *sections = re.split(r"(?m)^(Args|Returns|Raises|Attributes|Example):\n", inspect.getdoc(member) or "")
    blocks = [text.strip()]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title == "Example":
            blocks.append(f"```pycon\n{inspect.cleandoc(chr(10) + body)}\n```")
        elif title == "Returns":
            blocks.append(f"**Returns:** {' '.join(body.split())}")
        else:
            entries = (
                " ".join(entry.split()).partition(": ") for entry in re.split(r"\n(?=    \S)", body.strip("\n"))
            )
            blocks.append(
                "\n".join([f"**{title}:**", "", *(f"- `{name}`: {meaning}" for name, _, meaning in entries)])
            )
    return "\n\n".join(filter(None, blocks))


def format_member(name, member, level):
    signature = inspect.signature(member, annotation_format=annotationlib.Format.STRING)
    parameters = [
        value.replace(annotation=value.empty) for key, value in signature.parameters.items() if key != "self"
    ]
    parameters = [
        value.replace(default=...) if len(repr(value.default)) > 40 and value.default is not value.empty else value
        for value in parameters
    ]
    call = f"{name}{inspect.Signature(parameters)}".replace("Ellipsis", "...")
    return f"{'#' * level} {name.replace('__', r'\_\_')}\n\n`{call}`\n\n{format_docstring(member)}"


def generate_api_page():
    blocks = ["# API reference", NOTICE, "These names are imported from `kbvqa_hf`."]
    for name in kbvqa_hf.__all__:
        member = getattr(kbvqa_hf, name)
        if is_dataclass(member):
            page = "training.md" if name == "Recipe" else "settings.md"
            blocks.append(f"## {name}\n\n{format_docstring(member)}\n\nSee [its fields]({page}).")
            continue
        blocks.append(format_member(name, member, 2))
        blocks += [format_member(f"{name}.{method}", getattr(member, method), 3) for method in METHODS.get(name, [])]
    blocks.append("## Functions in submodules")
    for path in SUBMODULE_FUNCTIONS:
        module_name, _, name = f"kbvqa_hf.{path}".rpartition(".")
        blocks.append(format_member(f"{module_name}.{name}", getattr(import_module(module_name), name), 3))
    return blocks


def generate_settings_page():
    shipped = load_stored_settings(str(SHIPPED_CHECKPOINT))
    blocks = [
        "# Settings and options",
        NOTICE,
        "A setting is a keyword of `pipeline`, `vqa.replace` and `KBVQAProcessor`, and `--set NAME=VALUE` on the\n"
        'command line. "Shipped checkpoint" shows where `pipeline("kb-vqa")` uses another value than the default.\n'
        "[Configuration](configuration.md) explains how they combine.",
    ]
    for title, cls in SETTING_GROUPS.items():
        blocks += [f"## {title} settings", inspect.getdoc(cls), format_fields(cls, shipped)]
    return [*blocks, "## Call options", inspect.getdoc(Options), format_fields(Options)]


def generate_cli_page():
    blocks = [
        "# Command-line reference",
        NOTICE,
        "`kbvqa COMMAND`, or `python -m kbvqa_hf COMMAND`. The exit status is 0 on success, 1 on an error, 2 on a\n"
        "usage error, 3 if some rows failed, and 130 after Ctrl-C. `KBVQA_DEBUG=1` shows an error's traceback.",
    ]
    shared_groups = {}
    for name, summary in COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        import_module(f"kbvqa_hf.cli.{name}").add_arguments(parser)
        rows, links = [["Argument", "Meaning"]], []
        for group in parser._action_groups:
            group_rows = [format_action(parser, action) for action in group._group_actions]
            if group.title in ("vision models", "reader"):
                shared_groups.setdefault(group.title, group_rows)
                links.append(f"[{group.title}](#flags-for-the-{group.title.replace(' ', '-')})")
            else:
                rows += group_rows
        blocks += [
            f"## kbvqa {name}",
            summary + (f" It also takes the flags for the {' and the '.join(links)}." if links else ""),
        ]
        blocks.append(format_rows(rows))
    for title, rows in shared_groups.items():
        blocks += [f"## Flags for the {title}", format_rows([["Argument", "Meaning"], *rows])]
    return blocks


def format_action(parser, action):
    formatter = argparse.HelpFormatter(parser.prog, color=False)
    return [f"`{formatter._format_action_invocation(action)}`", (action.help or "") % vars(action)]


def generate_pages():
    pages = {"api.md": generate_api_page(), "settings.md": generate_settings_page(), "cli.md": generate_cli_page()}
    return {Path(__file__).with_name(name): "\n\n".join(blocks) + "\n" for name, blocks in pages.items()}


if __name__ == "__main__":
    for path, text in generate_pages().items():
        path.write_text(text, encoding="utf-8")
