"""Synthetic few-shot examples that show an untrained reader the form of an answer."""

from kbvqa_hf.schema import Context, DetectedObject, Scene, Shot

NOT_STATED = "not stated"
"""The reader's answer when the passages lack the fact."""


def create_shot(caption: str, objects: str, question: str, answer: str) -> Shot:
    detections = tuple(DetectedObject(label, 0.9, (0, 0, 100, 100)) for label in objects.split(", ") if label)
    return Shot(Context(question, Scene(caption, detections)), answer)


DIRECT_ANSWER_EXAMPLES = (
    create_shot(
        "A plate of sushi rolls next to a cup of tea.", "cup, bowl", "Which country is this dish from?", "japan"
    ),
    create_shot(
        "A woman swings a racket on a clay court.", "person, tennis racket", "What does she hope to hit?", "ball"
    ),
    create_shot("Sheep graze on a hill by a stone wall.", "sheep", "What is made from these animals' coats?", "wool"),
    create_shot(
        "A man crosses a street under an umbrella.", "person, umbrella, car", "Why is he holding that?", "rain"
    ),
    create_shot("An old black train puffs over a bridge.", "train", "What kind of engine pulls this?", "steam"),
    create_shot(
        "Oranges are piled up at a market stall.", "orange, person", "Which vitamin are these rich in?", "vitamin c"
    ),
    create_shot(
        "A sofa and a lamp face a television.", "couch, tv, remote", "What is this room called?", "living room"
    ),
    create_shot("Two boys stand on a pier with rods.", "person, boat", "What are the boys doing?", "fishing"),
)

MULTIPLE_CHOICE_EXAMPLES = (
    (DIRECT_ANSWER_EXAMPLES[0], ("mexico", "greece", "japan", "the united kingdom")),
    (DIRECT_ANSWER_EXAMPLES[3], ("rain", "it is fashionable", "sunshine", "to hide")),
    (DIRECT_ANSWER_EXAMPLES[4], ("diesel", "electric", "jet", "steam")),
    (DIRECT_ANSWER_EXAMPLES[6], ("garage", "living room", "kitchen", "office")),
)

DOCUMENT_EXAMPLES = (
    (
        create_shot("A grand piano stands on a stage.", "bench", "Who tunes this instrument?", "Mrs Alvarado"),
        ("The harp is tuned by Mr Fenwick.", "Each spring, Mrs Alvarado comes to tune the piano."),
    ),
    (
        create_shot("A ladder leans against a wall.", "", "On which shelf is this kept?", NOT_STATED),
        ("Tool: spade; Shelf: 4B; Deposit: 5 euros", "Tool: drill; Shelf: 9A; Deposit: 30 euros"),
    ),
    (
        create_shot("A wheelbarrow full of leaves.", "", "How much is the deposit for this?", "18 euros"),
        ("Tool: wheelbarrow; Shelf: 2C; Deposit: 18 euros", "Tool: rake; Shelf: 7D; Deposit: 6 euros"),
    ),
    (
        create_shot("A violin lies on a chair.", "chair", "When was this instrument bought?", NOT_STATED),
        ("The violin is insured by Calder Mutual.", "We bought the cello in 1987."),
    ),
)

EXPLANATION_EXAMPLES = (
    (DIRECT_ANSWER_EXAMPLES[0], "The photo shows sushi rolls, and sushi is a Japanese dish."),
    (DIRECT_ANSWER_EXAMPLES[2], "The animals in the photo are sheep, whose coats are spun into wool."),
    (DIRECT_ANSWER_EXAMPLES[6], "The photo shows a sofa and a television, which usually stand in a living room."),
)
