"""The on-disk cache of int8 graphs, and their ONNX Runtime sessions."""

import hashlib
import json
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import xxhash
from filelock import FileLock
from huggingface_hub import constants

from kbvqa_hf.runtime.quantization import get_weight_limit
from kbvqa_hf.utils.files import write_atomic

GRAPH_FORMAT = 3
"""Increase it when a change to the graph writers or the quantization makes stored graphs stale."""
GRAPH_FILE, WEIGHTS_FILE, EMBEDDINGS_FILE, MANIFEST_FILE = "graph.onnx", "weights.bin", "embeddings.bin", "graph.json"


@dataclass(frozen=True)
class GraphId:
    """The cache holds one graph for each `name`, and replaces it when `revision` changes."""

    name: str
    revision: str


class CompiledGraph:
    """A graph from the cache. `write` fills an empty directory, and is called if there is no intact copy.

    Attributes:
        directory: The directory that holds the graph's files.
    """

    def __init__(self, graph_id: GraphId, write: Callable[[Path], None]) -> None:
        self._key = [graph_id.name, graph_id.revision, GRAPH_FORMAT, get_weight_limit()]
        name_digest = hashlib.sha256(graph_id.name.encode()).hexdigest()[:16]
        self.directory = Path(constants.HF_ASSETS_CACHE, "kbvqa_hf", "compiled", name_digest)
        if not self._is_intact():
            try:
                self.directory.parent.mkdir(parents=True, exist_ok=True)
                with FileLock(self.directory.with_suffix(".lock")):
                    if not self._is_intact():  # Another process may have written it in the meantime.
                        self._compile(graph_id, write)
            except OSError as error:
                warnings.warn(
                    f"The graph cache {self.directory} is not writable ({error}), so {graph_id.name} is compiled on "
                    "every start. Set HF_ASSETS_CACHE to a writable directory.",
                    stacklevel=2,
                )
                self._temporary_directory = tempfile.TemporaryDirectory(prefix="kbvqa-", ignore_cleanup_errors=True)
                self.directory = Path(self._temporary_directory.name)
                self._compile(graph_id, write)
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read on import.
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.enable_mem_pattern = False  # Shapes change with every pass.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # Fused as written.
        options.add_session_config_entry("session.force_spinning_stop", "1")  # Other models need the cores next.
        self._session = onnxruntime.InferenceSession(self.directory / GRAPH_FILE, options, ["CPUExecutionProvider"])

    def run(self, inputs: Mapping[str, np.ndarray]) -> list[torch.Tensor]:
        return [torch.from_numpy(output) for output in self._session.run(None, inputs)]

    def _compile(self, graph_id: GraphId, write: Callable[[Path], None]) -> None:
        print(f"Preparing {graph_id.name} for this CPU. This happens once.", file=sys.stderr)
        shutil.rmtree(self.directory, ignore_errors=True)  # Not overwritten: another process may have mapped it.
        self.directory.mkdir()
        write(self.directory)
        write_atomic(self.directory / MANIFEST_FILE, json.dumps(self._describe_files()).encode())

    def _is_intact(self) -> bool:
        try:
            manifest = json.loads((self.directory / MANIFEST_FILE).read_bytes())
            return manifest["key"] == self._key and manifest == self._describe_files()
        except OSError, ValueError, TypeError, KeyError:
            return False

    def _describe_files(self) -> dict[str, object]:
        digests = {}
        for name in (GRAPH_FILE, WEIGHTS_FILE, EMBEDDINGS_FILE):
            if (self.directory / name).exists():
                with (self.directory / name).open("rb") as file:
                    digests[name] = hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
        return {"key": self._key, "digests": digests}
