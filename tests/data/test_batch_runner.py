import os
import socket
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pytest

from kbvqa_hf.data import batch_runner
from kbvqa_hf.data.batch_runner import BatchRunner
from kbvqa_hf.data.batch_store import open_batch_store
from kbvqa_hf.data.sources import open_questions
from tests.data.fakes import get_image_name, read_files, save_image, save_questions
from tests.data.run_in_subprocess import build_and_predict

ROOT = Path(__file__).parents[2]
MODULE = "tests.data.run_in_subprocess"


def iter_results(table, process_batch, settings=None, batch_size=2, progress=False):
    runner = BatchRunner(open_questions(table), process_batch, settings or {}, batch_size, progress=progress)
    with open_batch_store(table.parent / "store", table) as store:
        yield from runner.iter_results(store)


def run_batches(*args, **kwargs):
    return [result.error or result.output for result in iter_results(*args, **kwargs)]


def test_runner_resumes_after_kill_with_identical_files(tmp_path):
    table = save_questions(tmp_path, 7)
    command = [sys.executable, "-m", MODULE, table, tmp_path / "killed", "--kill"]
    assert subprocess.run(command, cwd=ROOT).returncode != 0
    summary, processor = build_and_predict(table, tmp_path / "killed")
    assert summary.reused == 4
    assert len(processor.batches) == 2
    build_and_predict(table, tmp_path / "uninterrupted")
    assert read_files(tmp_path / "killed") == read_files(tmp_path / "uninterrupted")
    assert not list(tmp_path.rglob("*unfinished"))


def test_runner_writes_identical_files_with_two_processes(tmp_path):
    table = save_questions(tmp_path, 9)
    (tmp_path / get_image_name(2)).unlink()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = f"-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {port}".split()
    command = [sys.executable, *launcher, "-m", MODULE, table, tmp_path / "two"]
    subprocess.run(command, cwd=ROOT, check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, timeout=600)
    assert [(tmp_path / f"process{rank}.txt").read_text(encoding="utf-8") for rank in (0, 1)] == ["3", "2"]
    build_and_predict(table, tmp_path / "one")
    assert read_files(tmp_path / "two") == read_files(tmp_path / "one")


def test_runner_does_not_reuse_batches_of_other_settings_or_images(tmp_path):
    table = save_questions(tmp_path, 4)
    assert run_batches(table, lambda batch: ["first"] * 2) == ["first"] * 4
    assert run_batches(table, lambda batch: ["other"] * 2, {"model": "b"}) == ["other"] * 4
    save_image(tmp_path / get_image_name(3), 99)
    assert run_batches(table, lambda batch: ["again"] * 2) == ["first", "first", "again", "again"]


def test_batch_store_rejects_concurrent_run(tmp_path):
    table = save_questions(tmp_path, 1)
    with open_batch_store(tmp_path / "store", table) as store:
        with pytest.raises(FileExistsError, match="Another run"):
            run_batches(table, list)
        assert store.staging_directory.is_dir()


def test_runner_isolates_rejected_row_and_retries_it(tmp_path):
    def process_batch(batch):
        if any(row["question"].endswith("0") for row in batch):
            raise ValueError("too long")
        return ["ok"] * len(batch)

    table = save_questions(tmp_path, 3)
    assert run_batches(table, process_batch) == ["too long", "ok", "ok"]
    assert run_batches(table, lambda batch: ["fixed"] * 2) == ["fixed", "fixed", "ok"]


@pytest.mark.parametrize(("error_type", "max_calls"), [(ValueError, 8), (ConnectionError, 1)])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_runner_stops_early_when_models_reject_every_row(tmp_path, error_type, max_calls, batch_size):
    calls = []

    def process_batch(batch):
        calls.append(batch)
        raise error_type("no such model")

    with pytest.raises(error_type, match=r"^no such model"):
        run_batches(save_questions(tmp_path, 20), process_batch, batch_size=batch_size)
    assert len(calls) <= max_calls


def test_runner_raises_when_every_row_is_invalid(tmp_path):
    with pytest.raises(ValueError, match=r"Every row failed.*row 2: The question is empty"):
        run_batches(save_questions(tmp_path, 2, question=" "), list)


def test_runner_shows_rows_and_remaining_time_also_when_resumed(tmp_path, capsys):
    table = save_questions(tmp_path, 4)
    for _ in range(2):
        run_batches(table, lambda batch: [1, 2], progress=True)
        progress_text = capsys.readouterr().err
        assert "4/4 [" in progress_text
        assert "<" in progress_text


def test_runner_holds_one_batch_of_decoded_images_plus_prefetch(tmp_path, monkeypatch):
    references, live_counts = [], []
    load_image = batch_runner.load_image

    def load_and_count(source):
        image = load_image(source)
        references.append(weakref.ref(image))
        live_counts.append(sum(reference() is not None for reference in references))
        return image

    monkeypatch.setattr(batch_runner, "load_image", load_and_count)
    run_batches(save_questions(tmp_path, 100), lambda batch: [0] * len(batch), batch_size=25)
    assert len(live_counts) == 100
    assert max(live_counts) <= 25 + batch_runner.PREFETCH_ROWS + 1


def test_runner_retains_only_small_image_files(tmp_path, monkeypatch):
    table = save_questions(tmp_path, 2)
    large_path = tmp_path / get_image_name(1)
    large_path.write_bytes(large_path.read_bytes() + bytes(2000))
    monkeypatch.setattr(batch_runner, "LARGE_FILE_BYTES", 1000)
    small, large = iter_results(table, lambda batch: [0, 0])
    assert small.image_bytes == (tmp_path / get_image_name(0)).read_bytes()
    assert large.image_bytes is None


def test_runner_loads_huge_files_one_at_a_time(tmp_path, monkeypatch):
    barrier, overlaps = threading.Barrier(2), []
    read_question_image = batch_runner.read_question_image

    def wait_for_second_reader(question):
        try:
            barrier.wait(timeout=0.5)
            overlaps.append(question)
        except threading.BrokenBarrierError:
            pass
        return read_question_image(question)

    monkeypatch.setattr(batch_runner, "read_question_image", wait_for_second_reader)
    monkeypatch.setattr(batch_runner, "HUGE_FILE_BYTES", 0)
    assert run_batches(save_questions(tmp_path, 4), lambda batch: [0, 0]) == [0] * 4
    assert overlaps == []
