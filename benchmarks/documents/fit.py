"""Fit the weights of retrieval and verification, and write them to kbvqa_hf/retrieval/weights.json.

    python benchmarks/documents/fit.py OUTPUT_DIRECTORY --data DATA_DIRECTORY

DATA_DIRECTORY holds grocery/, encyclopedic/, okvqa/ and coco/. Only the tuning half of each benchmark is used. The
models' outputs are cached in OUTPUT_DIRECTORY. After a change of reader, `--only verified_field verified_passage`
is enough.
"""

import argparse
import json
import random
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tasks
import torch
from caching import cache_model_outputs
from scipy.optimize import minimize
from scipy.special import expit
from tqdm.auto import tqdm

from kbvqa_hf.cli.options import add_pipeline_options, load_pipeline
from kbvqa_hf.modeling import grounding, verification
from kbvqa_hf.modeling.model import Request
from kbvqa_hf.retrieval.entities import get_name_key
from kbvqa_hf.retrieval.retriever import MIN_RELEVANCE, DocumentRetriever
from kbvqa_hf.retrieval.selection import Excerpt
from kbvqa_hf.retrieval.terms import is_yes_no_question
from kbvqa_hf.retrieval.weights import WEIGHTS_PATH, load_weights
from kbvqa_hf.schema import Context
from kbvqa_hf.utils.images import load_image

L2_PENALTY = 0.3
"""On the weights of standardized features."""
SMALL_CATALOG_SIZES = (1, 3, 10)
ABSENT_FRACTION = 0.3
GENERAL_QUESTIONS_PER_TABLE = 40
GENERAL_QUESTIONS_PER_CORPUS = 150
NONNEGATIVE_FEATURES = {
    "text_coverage", "text_shortfall", "caption_coverage", "object_coverage", "collection", "scene", "image",
    "header_overlap", "reader",
}  # fmt: skip
"""Evidence for an entity or a field must not count against it, as it would to fit the look-alikes of one catalog."""

load_cached_image = cache(load_image)


class Sample(NamedTuple):
    features: dict
    targets: list
    """For each candidate, whether it is correct. If none is, the correct option is "none"."""
    weight: float = 1.0


def fit_softmax(samples, with_look_alike=False):
    """Return the weights that maximize the likelihood of a softmax over each sample's candidates and "none"."""
    samples = [sample for sample in samples if len(sample.targets)]
    names, width = list(samples[0].features), max(len(sample.targets) for sample in samples)
    inputs = torch.zeros(len(samples), width, len(names), dtype=torch.float64)
    mask, targets = torch.zeros(2, len(samples), width + 1, dtype=torch.bool)
    for index, (features, sample_targets, _) in enumerate(samples):
        count = len(sample_targets)
        inputs[index, :count] = torch.from_numpy(np.column_stack([features[name] for name in names]))
        mask[index, :count], targets[index, :count] = True, torch.tensor(list(map(bool, sample_targets)))
    targets[:, -1], mask = ~targets.any(dim=1), mask[:, :-1]
    mean, deviation = inputs[mask].mean(dim=0), inputs[mask].std(dim=0).clamp_min(1e-6)
    inputs, sample_weights = (inputs - mean) / deviation, torch.tensor([sample.weight for sample in samples])

    def compute_loss(values):
        parameters = torch.tensor(values, requires_grad=True)
        weights, bias, look_alike = parameters[:-2], parameters[-2], parameters[-1]
        logits = (inputs @ weights + bias).masked_fill(~mask, -1e9)
        logprobs = torch.cat([logits, look_alike * logits.amax(dim=1, keepdim=True)], dim=1).log_softmax(dim=1)
        loss = (
            L2_PENALTY * weights @ weights
            - logprobs.masked_fill(~targets, -1e9).logsumexp(dim=1) @ sample_weights.double()
        )
        loss.backward()
        return loss.item(), parameters.grad.numpy()

    bounds = [(0 if name in NONNEGATIVE_FEATURES else None, None) for name in names]
    bounds += [(None, None), (0, 0.9 if with_look_alike else 0)]
    result = minimize(compute_loss, np.zeros(len(bounds)), jac=True, bounds=bounds)
    weights = result.x[:-2] / deviation.numpy()
    fitted = {"bias": result.x[-2] - weights @ mean.numpy(), **dict(zip(names, weights, strict=True))}
    print(f"{len(samples)} samples, loss {result.fun / sample_weights.sum():.3f}")
    fitted |= {"look_alike": result.x[-1]} if with_look_alike else {}
    return {name: round(float(value), 3) for name, value in fitted.items()}


def select_tuning(rows):
    return [row for row in rows if row["split"] == "tuning"]


class Fitter:
    def __init__(self, vqa, output_directory, data_directory):
        self.vqa, self.data_directory = vqa, data_directory
        self.town_directory, town_questions = tasks.load_town(output_directory / "town", data_directory / "coco")
        self.town_questions, self.tables = select_tuning(town_questions), select_tuning(tasks.load_tables())
        self.general_questions = tasks.load_general_questions(data_directory)

    def create_answerer(self, source):
        model = self.vqa.vqa_model
        return grounding.DocumentAnswerer(DocumentRetriever(source), model.router, model.extractor)

    def create_query(self, answerer, question, image=None):
        context = None if image else Context(question)
        return answerer.create_query(Request(question, (), {}, context, image and load_cached_image(image)))

    @cached_property
    def town(self):
        return self.create_answerer(self.town_directory)

    @cache  # noqa: B019
    def embed_question(self, question):
        return self.town.search.models.text_encoder.embed([question])[0]

    @cached_property
    def catalogs(self):
        """Catalogs of many forms and sizes, each with (question, name or None) pairs, and their weight."""
        generator = random.Random(0)
        rows, questions = tasks.load_grocery(self.data_directory)
        questions = [row | {"item": row["product"]} for row in select_tuning(questions)]
        shop_images = {row["product"]: row["image"] for row in questions}
        forms = {
            "complete": rows,
            "without images": [{name: cell for name, cell in row.items() if name != "image"} for row in rows],
            "names alone": [{"name": row["name"], "shelf": row["shelf"]} for row in rows],
            "without names": [{"name": f"No. {index}", "image": row["image"]} for index, row in enumerate(rows)],
            "half illustrated": [row | {"image": generator.choice([row["image"], ""])} for row in rows],
            "shop images": [row | {"image": shop_images.get(row["name"], row["image"])} for row in rows],
        }
        catalogs = []

        def add_small_catalogs(pool, question, name, weight):
            size = generator.choice(SMALL_CATALOG_SIZES)
            own_rows = [row for row in pool if row["name"] == name and generator.random() > ABSENT_FRACTION]
            others = generator.sample([row for row in pool if row["name"] != name], size - len(own_rows))
            catalogs.append((self.create_answerer(own_rows + others), [(question, name)], weight))

        for form, form_rows in forms.items():
            names = {row["name"]: form_row["name"] for row, form_row in zip(rows, form_rows, strict=True)}
            references = {row.get("image") for row in form_rows}
            pairs = [(row, names.get(row["item"])) for row in questions if row["image"] not in references]
            unrelated = [(row, None) for row in self.town_questions[::2] if row["item"].title() not in names]
            catalogs.append((self.create_answerer(form_rows), pairs + unrelated, 1.0 if form == "complete" else 0.25))
            for question, name in generator.sample(pairs, 60):
                add_small_catalogs(form_rows, question, name, 0.25)
        catalogs.append((self.town, [(row, row["item"]) for row in self.town_questions], 2.0))
        kinds = json.loads(Path(__file__).with_name("items.json").read_bytes()).values()
        for question in self.town_questions * 3:
            for names in (text.split(", ") for text in kinds):
                if question["item"] in names:
                    add_small_catalogs([{"name": name} for name in names], question, question["item"], 0.5)
        return catalogs

    def collect_entity_samples(self, use_image, use_scene):
        for answerer, pairs, weight in tqdm(self.catalogs, disable=None):
            search = answerer.search
            if use_scene and any(entity.images for entity in search.index.entities) and use_image:
                if all(entity.images for entity in search.index.entities):
                    continue
            elif not use_image and any(entity.images for entity in search.index.entities):
                continue
            for row, name in pairs:
                query = self.create_query(answerer, row["question"], row["image"])
                _, relevances = search.selector.compute_relevances(self.embed_question(row["question"]))
                query = query if use_image else replace(query, image=None)
                indices, features = search.matcher.compute_features(query, relevances, use_scene)
                keys = [get_name_key(search.index.entities[index].name) for index in indices]
                yield Sample(features, [bool(name) and key == get_name_key(name) for key in keys], weight)

    def iter_field_questions(self):
        """Yield an answerer for a table, a question, and the header that it asks for, or ""."""
        for index, table in enumerate(self.tables):
            answerer = self.create_answerer([table["row"]])
            yield from ((answerer, row["question"], row["header"]) for row in table["questions"])
            for question in self.general_questions[index::200][:GENERAL_QUESTIONS_PER_TABLE]:
                yield answerer, question, ""

    def collect_field_samples(self):
        for answerer, question, header in self.iter_field_questions():
            selector = answerer.search.selector
            columns, features = selector.compute_column_features(question, self.embed_question(question))
            yield Sample(features, [column.header == header for column in columns])

    def collect_verified_field_samples(self):
        for answerer, question, header in tqdm(list(self.iter_field_questions()), disable=None):
            [selection] = answerer.search.selector.select_fields(question, self.embed_question(question))
            if selection.get_best_field()[1] >= MIN_RELEVANCE and grounding.requires_verification(question, selection):
                prompt, cells = answerer.build_field_prompt(self.create_query(answerer, question), selection)
                features = verification.compute_field_features(
                    answerer.run_reader([prompt])[0], question, cells, selection
                )
                yield Sample(features, [column == header for column in selection.logits])

    def iter_passage_questions(self, article_step=1):
        """Yield a question, its entity's name, that entity's excerpts, and the accepted answers."""

        def find_excerpts(answerer, name, question):
            index = answerer.search.index
            entities = [index.entities[item] for item in index.entities_by_name.get(get_name_key(name), [])]
            selector, embedding = answerer.search.selector, self.embed_question(question)
            return selector.find_entity_excerpts(entities[0], embedding) if entities else []

        for row in self.town_questions:
            excerpts = find_excerpts(self.town, row["item"], row["question"])
            others = [excerpt for excerpt in excerpts if excerpt.text != row["passage_start"]]
            if len(others) < len(excerpts):
                yield row["question"], row["item"], excerpts, row["answers"]
            yield row["question"], row["item"], others, []
        path, questions = tasks.load_encyclopedic(self.data_directory)
        articles = self.create_answerer(path)
        for row in select_tuning(questions)[::article_step]:
            name = row["search_text"]
            yield row["question"], name, find_excerpts(articles, name, row["question"]), [row["answer"]]
        for table in self.tables:
            excerpts = [Excerpt(text, None) for text in tasks.write_as_prose(table).values()]
            for row in table["questions"]:
                if row["header"] != table["name"] and not is_yes_no_question(row["question"]):
                    answers = [table["row"][row["header"]]] if row["header"] else []
                    yield row["question"], row["search_text"], excerpts, answers
        tuning_titles = {row["search_text"] for row in select_tuning(questions)}
        prose = [f"{row['title']}: {row['text']}" for row in tasks.read_csv(path) if row["title"] in tuning_titles]
        for offset, answerer in enumerate((self.town, self.create_answerer(prose))):
            selector = answerer.search.selector
            for question in self.general_questions[100 + offset :: 50][:GENERAL_QUESTIONS_PER_CORPUS]:
                similarities, _ = selector.compute_relevances(self.embed_question(question))
                yield question, "", selector.find_topic_excerpts(question, similarities), []

    def collect_passage_samples(self):
        for question, _, excerpts, answers in tqdm(list(self.iter_passage_questions()), disable=None):
            targets = [any(verification.find_answer_span(text, item.text) for text in answers) for item in excerpts]
            if excerpts and (any(targets) or not answers):
                selector = self.town.search.selector
                yield Sample(
                    selector.compute_excerpt_features(question, self.embed_question(question), excerpts), targets
                )

    def collect_verified_passage_samples(self):
        answerer = self.town
        questions = list(self.iter_passage_questions(article_step=3))  # Articles make the reader's longest prompts.
        for question, name, excerpts, answers in tqdm(questions, disable=None):
            reranked = answerer.search.selector.rerank_excerpts(question, self.embed_question(question), excerpts)
            if excerpts := [
                item for item in reranked[: answerer.settings.passages] if expit(item.logit) >= MIN_RELEVANCE
            ]:
                prompt = answerer.build_prompt(
                    self.create_query(answerer, question), [item.text for item in excerpts], name
                )
                quoted, features = verification.find_quoted_answers(
                    answerer.run_reader([prompt])[0], excerpts, question, name
                )
                for index, item in enumerate(quoted):
                    is_correct = any(tasks.has_same_core(item.text, answer) for answer in answers)
                    yield Sample({key: values[index : index + 1] for key, values in features.items()}, [is_correct])

    def fit_weights(self, name):
        if name in ("image", "image_and_scene", "scene"):
            return fit_softmax(self.collect_entity_samples("image" in name, "scene" in name), with_look_alike=True)
        return fit_softmax(getattr(self, f"collect_{name}_samples")())


def main():
    names = ["field", "passage", "image", "image_and_scene", "scene", "verified_field", "verified_passage"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--data", type=Path, required=True, metavar="DATA_DIRECTORY")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="the weights to fit")
    add_pipeline_options(parser)
    args = parser.parse_args()
    vqa = load_pipeline(args)
    cache_model_outputs(vqa, args.output_directory / "outputs.sqlite")
    fitter = Fitter(vqa, args.output_directory, args.data)
    for name in sorted(args.only, key=names.index):  # Verification uses the logits of selection.
        weights = fitter.fit_weights(name)
        print(name, weights, flush=True)
        load_weights.cache_clear()
        WEIGHTS_PATH.write_text(json.dumps(load_weights() | {name: weights}, indent=2) + "\n", encoding="utf-8")
        load_weights.cache_clear()


if __name__ == "__main__":
    main()
