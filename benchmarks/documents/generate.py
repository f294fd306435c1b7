"""Write an invented town's documents, and the answers that they give to questions.csv.

    python benchmarks/documents/generate.py DIRECTORY

DIRECTORY/documents is for `knowledge=`. DIRECTORY/questions.jsonl has each question, the path of its image within
COCO, and its `answers`, which are empty where the documents lack the fact. Every fact is drawn at random, so no model
knows it.

The questions, and the item that each image shows, are model-written and model-labelled. No item is in both the
`tuning` and the `held_out` half. items.json lists those items, and others that look or sound like them.
"""

import argparse
import csv
import json
import random
from collections import defaultdict
from itertools import product
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).parent
SURNAMES = [
    "Okafor", "Lindqvist", "Marchetti", "Nakamura", "Oyelaran", "Petrescu", "Quiroga", "Rasmussen", "Szabo",
    "Thackeray", "Uzun", "Valdez", "Whitlock", "Yilmaz", "Zielinski", "Abernathy", "Banerjee", "Castellan",
    "Dufresne", "Eriksen", "Fontaine", "Gallagher", "Haddad", "Ivanova", "Jovanovic",
]  # fmt: skip
PLACE_NAMES = [
    "Ashgrove", "Brackley", "Corvane", "Dunmere", "Elmstead", "Farrowby", "Glenholt", "Harwick", "Ivydale",
    "Juniper", "Kestwick", "Larkhill", "Marlow", "Northam", "Oakhurst", "Pembury", "Quarley", "Redmoor", "Selwyn",
    "Thornby", "Ulverne", "Varley", "Westmere", "Yarrow",
]  # fmt: skip
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]


def format_all(pattern, *values):
    return [pattern.format(*combination) for combination in product(*values)]


PEOPLE = format_all("{} {}", ["Dr", "Ms", "Mr"], SURNAMES)
FIRMS = format_all("{} {}", PLACE_NAMES, ["Trading", "Holdings", "Brothers", "Works"])
TIMES = format_all("{}:{}", range(6, 20), ["05", "20", "35", "50"])

# For each kind of item and each fact: the values that it may take, then the ways in which a sentence states it.
# A fact without sentences is a column of that kind's table.
FACTS = {
    "animals": {
        "keeper": (PEOPLE, "The keeper of the {item} is {value}.", "{value} is the keeper who cares for our {item}."),
        "enclosure": (
            format_all("Enclosure {}", range(11, 99)),
            "The {item} lives in {value}.",
            "Visitors will find the {item} in {value}, a short walk from the gate.",
        ),
        "feeding": (TIMES, "The {item} is fed at {value} every day.", "Feeding time for the {item} is {value}."),
        "sponsor": (
            FIRMS,
            "{value} sponsors the {item}.",
            "Our {item} is sponsored by {value}, to whom we are grateful.",
        ),
    },
    "products": {
        "aisle": (format_all("Aisle {}", range(11, 60)),),
        "price": (format_all("${}", range(12, 400)),),
        "supplier": (FIRMS,),
        "warranty": (format_all("{} months", range(7, 48)),),
    },
    "dishes": {
        "chef": (PEOPLE, "The {item} is prepared by chef {value}.", "Chef {value} makes the {item} from scratch."),
        "day": (DAYS, "The canteen serves {item} on {value}.", "{value} is the day when {item} is on the menu."),
        "counter": (format_all("Counter {}", range(11, 40)),),
        "calories": (format_all("{}", range(111, 900)),),
    },
    "sports": {
        "coach": (PEOPLE, "{value} coaches {item}.", "Lessons in {item} are given by the club coach, {value}."),
        "venue": (
            format_all("{} {}", PLACE_NAMES, ["Hall", "Park", "Pavilion"]),
            "The {item} club meets at {value}.",
            "{value} is the venue for {item}.",
        ),
        "fee": (
            format_all("${}", range(41, 400)),
            "Membership for {item} costs {value} a year.",
            "The yearly fee for {item} is {value}, payable in spring.",
        ),
        "start": (
            TIMES,
            "Training for {item} starts at {value}.",
            "Be ready at {value}, when {item} practice begins.",
        ),
    },
    "vehicles": {
        "depot": (
            format_all("{} Depot", PLACE_NAMES),
            "The {item} is kept at {value}.",
            "When not in use, the {item} is stored at {value}.",
        ),
        "mechanic": (PEOPLE, "The mechanic for the {item} is {value}.", "{value}, a mechanic, services the {item}."),
        "permit": (
            format_all("Permit {}{}", "KMRTX", range(11, 99)),
            "Operating the {item} requires {value}.",
            "Nobody may take out the {item} without {value}.",
        ),
    },
    "streets": {"warden": (PEOPLE,), "zone": (format_all("Zone {}", range(11, 99)),), "sweeping": (DAYS,)},
    "fixtures": {
        "contractor": (FIRMS, "{value} is the contractor that maintains every {item} in town."),
        "interval": (format_all("{} weeks", range(5, 40)), "Each {item} is inspected every {value}."),
    },
}
HEADERS = {"zone": "Parking zone", "sweeping": "Sweeping day"}
NAME_HEADERS = {"products": "Product", "dishes": "Dish", "streets": "Street"}


def generate_town(output_directory, seed=0):
    """Write the documents and the questions with their answers, and return the questions."""
    with (BENCHMARK_DIRECTORY / "questions.csv").open(encoding="utf-8", newline="") as file:
        questions = list(csv.DictReader(file))
    items = {
        kind: text.split(", ") for kind, text in json.loads((BENCHMARK_DIRECTORY / "items.json").read_bytes()).items()
    }
    items["streets"] += format_all("{} {}", PLACE_NAMES, ["Road", "Street", "Avenue", "Lane"])
    withheld = {(row["item"], row["fact"]) for row in questions if row["documented"] == "no"}
    documents = Path(output_directory) / "documents"
    documents.mkdir(parents=True, exist_ok=True)

    generator, stated = random.Random(seed), {}
    for kind, facts in FACTS.items():
        sentences, table = [], defaultdict(dict)
        for item, (fact, (values, *templates)) in product(sorted(items[kind]), facts.items()):
            if (item, fact) in withheld:
                continue
            value = generator.choice(values)
            if templates:
                sentences.append(generator.choice(templates).format(item=item, value=value))
                stated[item, fact] = value, sentences[-1]
            else:
                table[item][HEADERS.get(fact, fact.capitalize())] = value
                stated[item, fact] = value, f"{NAME_HEADERS[kind]}: {item};"
        if sentences:
            generator.shuffle(sentences)
            (documents / f"{kind}.txt").write_text("\n\n".join(sentences) + "\n", encoding="utf-8")
        if table:
            write_table(documents / f"{kind}.csv", NAME_HEADERS[kind], table)

    for question_id, row in enumerate(questions, 1):
        answer, passage = stated[row["item"], row["fact"]] if row["documented"] == "yes" else ("", "")
        row |= {"question_id": question_id, "answers": get_accepted_answers(answer), "passage_start": passage}
    lines = "".join(json.dumps(row) + "\n" for row in questions)
    (Path(output_directory) / "questions.jsonl").write_text(lines, encoding="utf-8")
    return questions


def get_accepted_answers(answer):
    """Return the answer as the documents give it, and without its label: "14" is as correct as "Aisle 14"."""
    labels = {"Dr", "Ms", "Mr", "Aisle", "Enclosure", "Counter", "Zone", "Permit", "Depot"}
    bare = " ".join(word for word in answer.split() if word not in labels).lstrip("$")
    return list(dict.fromkeys(filter(None, [answer, bare])))


def write_table(path, name_header, table):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, [name_header, *max(table.values(), key=len)])
        writer.writeheader()
        writer.writerows({name_header: item, **cells} for item, cells in table.items())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    question_count = len(generate_town(arguments.output_directory, arguments.seed))
    print(f"Wrote {question_count} questions and their documents to {arguments.output_directory}")
