"""Word documents as blocks, by way of HTML."""

import io
import zipfile
from pathlib import Path

import mammoth
from lxml import etree

from kbvqa_hf.retrieval.parsers.blocks import Block
from kbvqa_hf.retrieval.parsers.html import parse_html

STYLE_MAP = """
p[style-name='Title'] => h1:fresh
p[style-name='List Bullet 2'] => ul|ol > li > ul > li:fresh
p[style-name^='List Bullet'] => ul > li:fresh
p[style-name^='List Number'] => ol > li:fresh
"""
_NAMESPACES = {"w": "http://schemas.openxmlformats.org/wordprocessingml/2006/main"}
_HIDDEN_RUNS = "//w:r[w:rPr/*[self::w:vanish or self::w:dstrike][not(@w:val='0' or @w:val='false')]]"


def parse_docx(path: Path, max_bytes: int) -> list[Block]:
    """Return the blocks of a document, with tracked changes accepted and without hidden or struck-out text."""
    try:
        html = mammoth.convert_to_html(_remove_hidden_text(path, max_bytes), style_map=STYLE_MAP).value
    except PermissionError:
        raise
    except Exception as error:  # A damaged file raises zlib, XML, key and attribute errors.
        raise ValueError(
            f"it is not a Word document that can be read ({error}). Save it again as .docx, without a password."
        ) from error
    return parse_html(f"<body>{html}", number_blocks=True)


def _remove_hidden_text(path: Path, max_bytes: int) -> io.BytesIO:
    """Return a copy of the file without hidden runs, which mammoth would convert like any other."""
    copy = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(copy, "w") as target:
        if sum(member.file_size for member in source.infolist()) > max_bytes:
            raise ValueError(f"over {max_bytes >> 20} MB when unpacked")
        for name in source.namelist():
            data = source.read(name)
            if name.endswith(".xml") and (b"vanish" in data or b"dstrike" in data):
                root = etree.fromstring(data, etree.XMLParser(resolve_entities=False))
                for run in root.xpath(_HIDDEN_RUNS, namespaces=_NAMESPACES):
                    run.getparent().remove(run)
                data = etree.tostring(root)
            target.writestr(name, data)
    return copy
