"""Synthetic document examples: random facts about an object in the image, which the question does not name."""

import re
from collections.abc import Sequence
from dataclasses import replace
from random import Random

from kbvqa_hf.modeling.training.examples import TrainingExample
from kbvqa_hf.modeling.training.synthetic_facts import CATEGORIES, FACT_TEMPLATES, SYNONYMS, FactTemplate
from kbvqa_hf.processing.prompts import NOT_STATED
from kbvqa_hf.schema import Context, DetectedObject, Passage, QuestionFeatures, Scene

UNANSWERABLE_FRACTION = 0.25
"""The fraction of examples whose passages lack the answer."""
NAME_HEADERS = ("item", "Item", "name", "Type", "description")
HEADINGS = ("Staff notes", "Handbook", "Inventory", "Site guide")

type Record = tuple[str, dict[FactTemplate, str]]
"""An object's label, and the value of each fact about it."""


def find_main_object(scene: Scene) -> str | None:
    """Return the label of the first object that the caption mentions, or else of the largest. People do not count."""

    def get_prominence(item: DetectedObject) -> tuple[float, float]:
        position, (left, top, right, bottom) = find_mention(item.label, scene.caption), item.box
        return float("-inf") if position is None else -position, (right - left) * (bottom - top)

    objects = [item for item in scene.objects if item.label != "person"]
    return max(objects, key=get_prominence).label if objects else None


def find_mention(label: str, text: str) -> int | None:
    """Return the position in `text` of `label`, its synonym or their plural."""
    names = "|".join(map(re.escape, {label, SYNONYMS.get(label, label)}))
    match = re.search(rf"\b({names})(e?s)?\b", text, re.IGNORECASE)
    return match.start() if match else None


def create_document_example(context: Context, random: Random) -> TrainingExample:
    """Return a question about the scene's main object, with one to three passages that may hold the answer."""
    label = find_main_object(context.scene)
    assert label is not None
    hypernyms, absent_labels = get_category(label, context.scene, random)
    target_fact, *other_facts = random.sample(FACT_TEMPLATES, 5)
    listed_facts = [target_fact, *other_facts[: random.choice((0, 0, 1, 1, 2))]]

    def create_record(name: str, facts: Sequence[FactTemplate]) -> Record:
        return name, {fact: fact.sample_value(random) for fact in random.sample(facts, len(facts))}

    distractors = [create_record(name, listed_facts) for name in absent_labels[:3]]
    distractors.append(create_record(label, other_facts[2 : random.randint(3, 4)]))
    passage_count = random.choice((1, 2, 2, 3, 3))
    records, answer = random.sample(distractors, min(passage_count, len(distractors))), NOT_STATED
    if random.random() >= UNANSWERABLE_FRACTION:
        index = random.choice((0, random.randrange(len(records))))  # Retrieval tends to rank it first.
        records[index] = create_record(label, listed_facts)
        answer = records[index][1][target_fact]
    template = random.choice(target_fact.questions)
    question = template.format(this=f"this {random.choice([*hypernyms, 'item'])}")
    context = replace(context, question=question, question_features=QuestionFeatures())
    return TrainingExample(context, (answer,), passages=format_passages(records, random), kind="document")


def create_unrelated_example(context: Context, random: Random) -> TrainingExample:
    """Return the context's own question with passages that do not answer it, some about the main object."""
    label = find_main_object(context.scene)
    _, absent_labels = get_category(label or "", context.scene, random)
    names = [*filter(None, [label]), *absent_labels[:2]]
    records = [
        (name, {fact: fact.sample_value(random) for fact in random.sample(FACT_TEMPLATES, random.randint(1, 2))})
        for name in random.sample(names, random.randint(1, len(names)))
    ]
    return TrainingExample(context, (NOT_STATED,), passages=format_passages(records, random), kind="unrelated")


def get_category(label: str, scene: Scene, random: Random) -> tuple[Sequence[str], list[str]]:
    """Return the hypernyms of `label`, and the labels that are not in `scene`, those of its category first."""
    hypernyms, members = next((entry for entry in CATEGORIES.items() if label in entry[1]), (("object",), ()))
    other_labels = [name for names in CATEGORIES.values() for name in names if name not in members]
    scene_text = " ".join([scene.caption, *(item.label for item in scene.objects)])
    names = [*random.sample(members, len(members)), *random.sample(other_labels, len(other_labels))]
    return hypernyms, [name for name in names if find_mention(name, scene_text) is None]


def format_passages(records: Sequence[Record], random: Random) -> tuple[Passage, ...]:
    """Return a passage for each record: mostly all prose or all table rows, like the passages of one file."""
    is_table, name_header, variant = random.random() < 0.45, random.choice(NAME_HEADERS), random.randrange(60)
    texts = []
    for label, facts in records:
        name = random.choice((label, SYNONYMS.get(label, label)))
        if is_table != (random.random() < 0.1):
            cells = [f"{fact.headers[variant % len(fact.headers)]}: {value}" for fact, value in facts.items()]
            texts.append("; ".join([f"{name_header}: {name.capitalize() if variant % 2 else name}", *cells]))
        else:
            texts.append(format_prose(name, facts, random))
    return tuple(Passage(text, "synthetic") for text in texts)


def format_prose(name: str, facts: dict[FactTemplate, str], random: Random) -> str:
    heading = random.choice(("", "", "", name.capitalize(), random.choice(HEADINGS)))
    sentences: list[str] = []
    for fact, value in facts.items():
        has_antecedent = sentences or heading == name.capitalize()
        if has_antecedent and random.random() < 0.7:
            subject = "it"
        else:
            subject = f"{random.choice(('the', 'the', 'our'))} {name}"
        template = random.choice(fact.sentences)
        if template.startswith("{subject}"):
            subject = subject[0].upper() + subject[1:]
        sentences.append(template.format(subject=subject, value=value))
    text = " ".join(sentences)
    return f"{heading}: {text}" if heading else text
