"""What importing the package registers with transformers, in a new interpreter."""

import subprocess
import sys

import pytest

CHECKS = """
import transformers
processor = transformers.AutoProcessor.from_pretrained(f"{kbvqa_hf.__path__[0]}/checkpoint")
assert type(processor) is kbvqa_hf.KBVQAProcessor
assert processor.settings.calibration
assert "kb-vqa" in transformers.pipelines.get_supported_tasks()
"""
PACKAGE_FIRST = f"""
import sys, kbvqa_hf
assert "torch" not in sys.modules
{CHECKS}
"""
TRANSFORMERS_FIRST = f"""
import sys
from transformers import AutoProcessor, PreTrainedModel, Trainer, pipeline
import datasets, peft, PIL.Image

def list_attributes():
    packages = ("transformers", "torch", "peft", "datasets", "PIL", "huggingface_hub")
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in packages]
    classes = [value for module in modules for value in list(vars(module).values()) if type(value) is type]
    return {{(id(owner), name): value for owner in modules + classes for name, value in list(vars(owner).items())}}

before = list_attributes()
import kbvqa_hf
{CHECKS}
for name in kbvqa_hf.__all__:
    getattr(kbvqa_hf, name)
for key, value in list_attributes().items():
    origin = getattr(value, "__module__", "") if type(value) is type(list_attributes) else ""
    assert not str(origin).startswith("kbvqa_hf"), key
    assert key not in before or not callable(before[key]) or before[key] is value, key
"""


@pytest.mark.parametrize("code", [PACKAGE_FIRST, TRANSFORMERS_FIRST], ids=["package first", "transformers first"])
def test_import_registers_the_task_and_the_processor_and_patches_nothing(code):
    subprocess.run([sys.executable, "-c", code], check=True)
