"""Examples that teach the reader to copy an answer from its prompt, or to abstain. They need no image."""

from random import Random

from kbvqa_hf.modeling.training.captions import mask_answers
from kbvqa_hf.modeling.training.examples import Row, TrainingExample, compute_answer_distribution
from kbvqa_hf.modeling.training.synthetic import NAME_HEADERS, format_prose
from kbvqa_hf.modeling.training.synthetic_facts import (
    BOOLEAN_FACTS,
    CATEGORIES,
    FACT_TEMPLATES,
    OCR_CAPTIONS,
    OCR_FACTS,
    OCR_FILLERS,
    generate_name,
)
from kbvqa_hf.processing.prompts import NOT_STATED
from kbvqa_hf.schema import Context, Passage, Scene

UNANSWERABLE_FRACTION = 0.3
BOOLEAN_FRACTION = 0.2
TABLE_FRACTION = 0.5


def create_entity_example(random: Random) -> TrainingExample:
    """Return a question about an entity that retrieval has identified, with its table row or its prose."""
    hypernyms, labels = random.choice(list(CATEGORIES.items()))
    name = random.choice(("{0} {1}", "{0} {1}", "{0}", "{1}")).format(generate_name(random), random.choice(labels))
    name, is_answerable = name[0].upper() + name[1:], random.random() >= UNANSWERABLE_FRACTION
    this = random.choice(("this", "this", "it", f"this {random.choice(hypernyms)}", "this item"))
    if random.random() < BOOLEAN_FRACTION:
        (header, same_question, opposite_question), other_fact = random.sample(BOOLEAN_FACTS, 2)
        value, is_negated = random.random() < 0.5, random.random() < 0.4
        texts = [f"name: {name}; {header if is_answerable else other_fact[0]}: {'yes' if value else 'no'}"]
        question, answer = opposite_question if is_negated else same_question, "yes" if value != is_negated else "no"
    else:
        target_fact, *other_facts = random.sample(FACT_TEMPLATES, random.randint(3, 6))
        facts = [*other_facts, *[target_fact] * is_answerable]
        values = {fact: fact.sample_value(random) for fact in random.sample(facts, len(facts))}
        question, answer = random.choice(target_fact.questions), values.get(target_fact, "")
        if random.random() < TABLE_FRACTION:
            cells = [f"{random.choice(fact.headers).lower().replace('_', ' ')}: {values[fact]}" for fact in values]
            texts = ["; ".join([f"{random.choice(NAME_HEADERS).lower()}: {name}", *cells])]
        else:
            items, split_index = list(values.items())[:4], random.randint(1, 4)
            is_answerable = target_fact in dict(items)
            parts = filter(None, (items[:split_index], items[split_index:]))
            texts = [format_prose(name, dict(part), random) for part in parts]
    return TrainingExample(
        Context(question.format(this=this), Scene(name)),
        (answer if is_answerable else NOT_STATED,),
        passages=tuple(Passage(text, "synthetic") for text in texts),
        kind="entity",
    )


def create_ocr_example(random: Random) -> TrainingExample:
    """Return a question whose answer is part of the text in the image."""
    facts = random.sample(OCR_FACTS, random.randint(1, 3))
    values = [fact.sample_value(random) for fact in facts]
    lines = [random.choice(fact.sentences).format(value=value) for fact, value in zip(facts, values, strict=True)]
    lines += [filler.format(name=generate_name(random)) for filler in random.sample(OCR_FILLERS, random.randint(0, 2))]
    random.shuffle(lines)
    scene = Scene(random.choice(OCR_CAPTIONS), text=tuple(lines))
    return TrainingExample(Context(random.choice(facts[0].questions), scene), (values[0],), kind="ocr")


def create_rationale_example(row: Row, random: Random) -> TrainingExample | None:
    """Return a question with its annotators' rationales as the document, or None if they do not suit.

    Either a rationale states the most frequent reference, or all that mention any reference are left out.
    """
    rationales = [text.strip() for text in row.get("rationales") or ()]
    if not rationales:
        return None
    answer = compute_answer_distribution(row["answers"])[0][0]
    references = [*row["answers"], *(row.get("choices") or ())]
    texts = [text for text in rationales if mask_answers(text, references) == text]
    if random.random() < UNANSWERABLE_FRACTION:
        answer = NOT_STATED
    elif stating_texts := [text for text in rationales if f" {answer} " in f" {text.lower().rstrip('.')} "]:
        texts.insert(random.randint(0, len(texts)), stating_texts[0])
    else:
        return None
    passages = (Passage(" ".join(texts), "rationales"),)
    return TrainingExample(Context(row["question"]), (answer,), passages=passages, kind="rationale") if texts else None
