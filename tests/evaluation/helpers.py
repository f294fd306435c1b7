import json
from pathlib import Path


def write_file(name, content):
    """Write text as it is, a list to a .jsonl file as JSON Lines, and anything else as JSON."""
    if not isinstance(content, str):
        content = "\n".join(map(json.dumps, content)) if name.endswith(".jsonl") else json.dumps(content)
    Path(name).write_text(content, encoding="utf-8")
    return name


def write_vqa_results(*pairs, name="results.json"):
    return write_file(name, [{"question_id": question_id, "answer": answer} for question_id, answer in pairs])


def get_means(result):
    return {name: summary.score.mean for name, summary in result.metrics.items()}


def get_scores(result):
    return [answer.score for answer in result.answers]
