import numpy as np
import pytest
from datasets import Dataset, Image

from kbvqa_hf.retrieval.few_shot import ExampleSelector
from kbvqa_hf.schema import Context, QuestionFeatures, Scene


class FakeTextEncoder:
    """Questions are similar if both or neither are about eating."""

    model_id = "fake"

    def embed(self, texts):
        return np.array([[1, 0] if "eat" in text else [0, 1] for text in texts], np.float32)

    embed_cached = embed


def create_context(question="What does it eat?", image_embedding=(1, 0), latent_embedding=(1, 0), image_hash="query"):
    features = QuestionFeatures(image_embedding=image_embedding, latent_embedding=latent_embedding)
    return Context(question, Scene("A caption."), features, image_hash)


def create_row(answer, *args, **columns):
    return create_context(*args, image_hash=answer).to_row() | {"answers": [answer], "image_id": answer} | columns


ROWS = [
    create_row("neither", "Who made it?", (0, 1), (5, 1), custom=[0.0, 1.0]),
    create_row("image", "Who made it?", (9, 0), (0, 1), custom=[1.0, 0.0]),
    create_row("both", "What do they eat?", (2, 1), (1, 1), custom=[-1.0, 0.0]),
    create_row("question", "What do they eat?", (1, 3), (-1, 0), custom=[1.0, 1.0]),
]
"""Each answer says what the row has in common with the default context."""


def select_answers(selector, context=None, count=4, **kwargs):
    return [shot.answer for shot in selector.select_examples([context or create_context()], count, **kwargs)[0]]


@pytest.mark.parametrize("count", [4, 1, 0])
def test_similarity_is_the_mean_of_the_question_and_image_cosines(count):
    selector = ExampleSelector(ROWS, "similarity", embedder=FakeTextEncoder())
    assert select_answers(selector, count=count) == ["both", "question", "image", "neither"][:count]


def test_latent_compares_the_captioners_hidden_states():
    assert select_answers(ExampleSelector(ROWS, "latent")) == ["neither", "both", "image", "question"]


def test_latent_compares_a_column_that_the_question_must_have_too():
    selector = ExampleSelector(ROWS, "latent", column="custom")
    assert select_answers(selector, rows=[{"custom": np.array([3, 0])}]) == ["image", "question", "neither", "both"]
    with pytest.raises(ValueError, match=r"What does it eat.*`custom`"):
        select_answers(selector)


def test_random_selection_depends_only_on_the_image_the_question_and_the_seed():
    rows = [create_row(str(index)) for index in range(50)]
    selector, contexts = ExampleSelector(rows, "random"), [create_context("Why?"), create_context()]
    assert selector.select_examples(contexts, 4)[1:] == ExampleSelector(rows, "random").select_examples(
        contexts[1:], 4
    )
    selections = [select_answers(selector, context) for context in (*contexts, create_context(image_hash="other"))]
    selections.append(select_answers(ExampleSelector(rows, "random", seed=1)))
    assert len(set(map(tuple, selections))) == 4


@pytest.mark.parametrize("strategy", ["random", "similarity", "latent"])
def test_selection_excludes_the_questions_image_by_hash_and_by_id(strategy):
    selector = ExampleSelector([*ROWS, create_row("copy", image_id=7)], strategy, embedder=FakeTextEncoder())
    answers = select_answers(selector, create_context(image_hash="both"), count=9, rows=[{"image_id": "7"}])
    assert sorted(answers) == ["image", "neither", "question"]


def test_images_without_a_hash_or_an_id_are_not_the_same_image():
    selector = ExampleSelector([{"question": "Why?", "answers": ["rain"], "image_id": None}], "random")
    assert select_answers(selector, Context("Why?"), rows=[{"image_id": None}]) == ["rain"]


def test_shot_has_the_most_frequent_answer_and_unanswered_rows_are_skipped():
    answers = {"a": ["hay", "grass", "", "", "", "grass"], "b": [], "c": "oats"}
    rows = [create_row(name, answers=values) for name, values in answers.items()]
    assert sorted(select_answers(ExampleSelector(rows, "random"))) == ["grass", "oats"]


def test_selector_decodes_no_image_of_a_dataset():
    rows = [{**row, "image": {"bytes": b"not an image", "path": None}} for row in ROWS]
    selector = ExampleSelector(Dataset.from_list(rows).cast_column("image", Image()), "latent")
    assert selector.provenance() == ExampleSelector(ROWS, "latent").provenance()
    assert selector.provenance() != ExampleSelector(ROWS[1:], "latent").provenance()
    assert selector.select_examples([create_context()], 1)[0][0].context.scene.caption == "A caption."


@pytest.mark.parametrize(
    ("rows", "strategy", "message"),
    [
        (ROWS, "nearest", "must be one of"),
        ({"train": ROWS}, "random", "one split"),
        ([create_row("a", answers=None)], "random", "has `answers`"),
        ([{"answers": ["a"]}], "random", "Example 0 has no question"),
        ([ROWS[0], create_row("a", latent_vector=[])], "latent", "Example 1 has no usable vector in `latent_vector`"),
    ],
)
def test_selector_rejects_unusable_examples(rows, strategy, message):
    with pytest.raises(ValueError, match=message):
        ExampleSelector(rows, strategy)


def test_selector_rejects_the_embeddings_of_another_model():
    with pytest.raises(ValueError, match="one model"):
        select_answers(ExampleSelector(ROWS, "latent"), create_context(latent_embedding=(1, 2, 3)))
