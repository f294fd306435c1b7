"""The vocabulary of synthetic documents: object categories, and templates of facts that no model can know."""

import calendar
import string
from collections.abc import Callable
from dataclasses import dataclass
from random import Random


def split_options(text: str) -> tuple[str, ...]:
    return tuple(option.strip() for option in text.split("|"))


# Maps a category's hypernyms to its members, which serve as each other's distractors. They cover COCO's labels.
CATEGORIES = {
    split_options(hypernyms): split_options(labels)
    for hypernyms, labels in {
        "animal|animal|creature": "bird|cat|dog|horse|sheep|cow|elephant|bear|zebra|giraffe|goat|camel|wolf",
        "vehicle": "bicycle|car|motorcycle|airplane|bus|train|truck|boat|van|tram|scooter",
        "food|fruit|product": "banana|apple|orange|pear|lemon|peach",
        "food|dish|snack": "sandwich|broccoli|carrot|hot dog|pizza|donut|cake|burger|bagel|pie",
        "appliance|machine|unit": "microwave|oven|toaster|refrigerator|hair drier|dishwasher|kettle",
        "device|gadget|equipment": "tv|laptop|mouse|remote|keyboard|cell phone|clock|tablet|printer",
        "furniture|piece": "chair|couch|bed|dining table|bench|desk|stool",
        "fixture|installation": "traffic light|fire hydrant|stop sign|parking meter|toilet|sink|street lamp",
        "equipment|gear": "frisbee|skis|snowboard|sports ball|kite|baseball bat|baseball glove|skateboard|surfboard|"
        "tennis racket",
        "accessory|article": "backpack|umbrella|handbag|tie|suitcase|scarf",
        "object|product": "bottle|wine glass|cup|fork|knife|spoon|bowl|vase|scissors|teddy bear|toothbrush|book|"
        "potted plant",
    }.items()
}
SYNONYMS = {
    "airplane": "plane", "bicycle": "bike", "cell phone": "mobile phone", "couch": "sofa", "dining table": "table",
    "donut": "doughnut", "motorcycle": "motorbike", "refrigerator": "fridge", "sports ball": "ball", "truck": "lorry",
    "tv": "television", "potted plant": "house plant", "fire hydrant": "hydrant",
}  # fmt: skip
SYLLABLES = split_options(
    "al|bar|bel|cor|dan|del|en|far|gil|hal|is|jor|kel|lin|mar|nor|os|pel|ren|sal|tor|ul|ven|wes|yar"
)
ENDINGS = split_options("a|o|in|ey|ton|wick|ford|berg|ez|ski|by|ham|ini|dal")
FIRST_NAMES = split_options(
    "Ada|Amir|Bea|Carlos|Chen|Dara|Elif|Femi|Greta|Hana|Ivan|Jo|Kofi|Lena|Mei|Nils|Omar|Priya|Quinn|Rosa|Sam|Tomas|"
    "Uma|Viktor|Wanda|Yusuf|Zoe"
)


def generate_name(random: Random) -> str:
    return ("".join(random.sample(SYLLABLES, random.randint(1, 2))) + random.choice(ENDINGS)).title()


def create_sampler(patterns: str) -> Callable[[Random], str]:
    """Return a function that samples one of `patterns` and fills its fields at random."""

    def sample_value(random: Random) -> str:
        return random.choice(split_options(patterns)).format(
            name=generate_name(random),
            first=random.choice(FIRST_NAMES),
            digit=random.randint(2, 9),
            small=random.randint(2, 28),
            pair=random.randint(10, 99),
            number=random.randint(100, 9999),
            letter=random.choice(string.ascii_uppercase),
            letters="".join(random.sample(string.ascii_uppercase, 2)),
            month=calendar.month_name[random.randint(1, 12)],
            weekday=calendar.day_name[random.randrange(7)],
            year=random.randint(1985, 2035),
        )

    return sample_value


@dataclass(frozen=True)
class FactTemplate:
    headers: tuple[str, ...]
    """The column names for a table row."""
    sentences: tuple[str, ...]
    """Format strings with the fields `subject` and `value`."""
    questions: tuple[str, ...]
    """Format strings with the field `this`, as in "this animal"."""
    sample_value: Callable[[Random], str]


PERSON = "{first} {name}|{first} {name}|{first}|Dr {name}"
DATE = "{small} {month}|{month} {year}|{small} {month} {year}|{month} {small}|{year}"
LOCATION = (
    "{name} Hall|Room {number}|Block {letter}|{name} Yard|the north wing|the basement|Zone {digit}|{name} Street"
)

FACT_TEMPLATES = [
    FactTemplate(split_options(headers), split_options(sentences), split_options(questions), create_sampler(values))
    for headers, sentences, questions, values in [
        (
            "contact|in charge|Responsible",
            "{value} looks after {subject}.|Questions about {subject} go to {value}.|"
            "{subject} is in the care of {value}.",
            "Who looks after {this}?|Who is responsible for {this}?|Whom do I ask about {this}?",
            PERSON,
        ),
        (
            "donor|Donated by",
            "{subject} was a gift from {value}.|{value} donated {subject}.",
            "Who donated {this}?|Who gave us {this}?",
            PERSON,
        ),
        (
            "aisle|Aisle",
            "You will find {subject} in aisle {value}.|Aisle {value} has {subject}.",
            "Which aisle is {this} in?|In what aisle can I find {this}?",
            "{small}|{pair}|{letter}{digit}|{small}{letter}",
        ),
        (
            "location|Kept in|site",
            "{subject} is kept in {value}.|We have moved {subject} to {value}.|Go to {value} for {subject}.",
            "Where is {this} kept?|Where can I find {this}?|Where does {this} belong?",
            LOCATION,
        ),
        (
            "next check|Inspection due",
            "The next check of {subject} is due: {value}.|{subject} must be inspected by {value}.",
            "When is {this} next checked?|By when must {this} be inspected?",
            DATE,
        ),
        (
            "arrived|Received",
            "{subject} has been with us since {value}.|Our records date the arrival of {subject} to {value}.",
            "When did {this} arrive?|Since when have we had {this}?",
            DATE,
        ),
        (
            "price|Cost|unit_price",
            "{subject} costs {value}.|We charge {value} for {subject}.|At {value}, {subject} is good value.",
            "How much does {this} cost?|What is the price of {this}?|What do we charge for {this}?",
            "${small}.{pair}|£{pair}|€{number}|{pair} euros|{digit}.{pair}|${number}",
        ),
        (
            "code|Reference|ID",
            "Quote {value} for {subject}.|{subject} is registered under the code {value}.",
            "What is the code for {this}?|Which reference number does {this} have?",
            "{letters}-{number}|{letter}{number}|{number}-{letter}|{letters}{pair}",
        ),
        (
            "supplier|Vendor",
            "{value} supplies {subject}.|We get {subject} from {value}.",
            "Who supplies {this}?|Which company do we get {this} from?",
            "{name} Ltd|{name} & Sons|{name} Trading|{name}",
        ),
        (
            "nickname|Known as",
            "Staff call {subject} {value}.|{subject} goes by the name {value}.",
            "What is the nickname of {this}?|What do the staff call {this}?",
            "{name}|{first}|Old {name}",
        ),
        (
            "origin|Comes from",
            "{subject} came from {value}.|{value} is where {subject} comes from.",
            "Where did {this} come from?|Which town is {this} from?",
            "{name}|Port {name}|{name} Valley|Lisbon|Osaka|Quito|Tartu|Accra",
        ),
        (
            "viewing time|Opens at",
            "Viewing of {subject} starts at {value}.|Come at {value} to see {subject}.",
            "At what time can I see {this}?|When does viewing of {this} start?",
            "{digit}:15|{digit}:30 pm|{digit} am|noon|1{digit}:45",
        ),
        (
            "cleaning day|Cleaned on",
            "We clean around {subject} every {value}.|{value} is cleaning day for {subject}.",
            "Which day is cleaning day for {this}?|On what day do we clean around {this}?",
            "{weekday}",
        ),
        (
            "stock|Quantity",
            "The latest count for {subject} was {value}.|Stock of {subject} stands at {value}.",
            "How many of {this} do we have?|What is the count for {this}?",
            "{digit}|{small}|{pair}|{number}",
        ),
        (
            "booking limit|Max. booking",
            "{subject} can be booked for up to {value}.|Bookings of {subject} end after {value}.",
            "For how long can {this} be booked?|What is the longest booking for {this}?",
            "{digit} days|{small} hours|{digit} weeks|{pair} minutes",
        ),
        (
            "tag|Label colour",
            "The tag for {subject} is {value}.|Use {value} labels for {subject}.",
            "What colour of tag does {this} get?|Which label colour is used for {this}?",
            "red|dark green|yellow|pale blue|violet|silver|amber",
        ),
        (
            "needs|Required",
            "Before going near {subject}, get {value}.|Work with {subject} requires {value}.",
            "What is required for working with {this}?|What do I need before going near {this}?",
            "rubber gloves|a day pass|form {letter}{pair}|written permission|safety boots|a visitor badge",
        ),
    ]
]

BOOLEAN_FACTS = [
    ("fragile", "Is {this} fragile?", "Is {this} hard to break?"),
    ("available", "Can I get {this} today?", "Is {this} sold out?"),
    ("waterproof", "Is {this} waterproof?", "Will rain damage {this}?"),
    ("hazardous", "Is {this} dangerous?", "Is {this} harmless?"),
    ("insured", "Does the insurance cover {this}?", "Is {this} uninsured?"),
    ("contains nuts", "Are there nuts in {this}?", "Is {this} nut free?"),
    ("discontinued", "Has {this} been discontinued?", "Is {this} still made?"),
    ("imported", "Does {this} come from abroad?", "Is {this} local?"),
    ("returnable", "Can I send {this} back?", "Is the sale of {this} final?"),
    ("second hand", "Has {this} been used before?", "Is {this} new?"),
]
"""A header, a question that has the same answer as its cell, and one that has the opposite."""

OCR_FACTS = [
    FactTemplate((), split_options(lines), split_options(questions), create_sampler(values))
    for lines, questions, values in [
        (
            "{value}|E-mail: {value}|Write to {value}",
            "What is the email address?|Which address can I write to?",
            "{first}@{name}.example|info@{name}.example|{first}.{name}@example.org",
        ),
        (
            "Tel. {value}|Call {value}|{value}",
            "What is the phone number?|Which number should I call?",
            "555-{number}|({pair}) 555 {number}|0{pair} {number} {pair}",
        ),
        (
            "S/N {value}|Serial no. {value}|SERIAL: {value}",
            "What is the serial number?|Which serial number is shown?",
            "{letters}-{number}-{letter}{digit}|{letter}{number}{letters}|{number}/{pair}",
        ),
        ("Total {value}|TO PAY {value}", "What is the total?|How much is due?", "${pair}.{pair}|{small}.{pair}"),
        (
            "Use by {value}|EXP {value}|Valid until {value}",
            "When does this expire?|What is the expiry date?",
            "{small} {month} {year}|{digit}/{year}|{year}-0{digit}-1{digit}",
        ),
        ("{value}|Visit {value}", "What is the website?|Which web address is given?", "www.{name}.example"),
        ("Password: {value}|Wi-Fi key {value}", "What is the password?", "{name}{pair}|{first}-{number}"),
        ("Name: {value}|Attn. {value}", "Whose name is written here?|Who is this for?", PERSON),
    ]
]
OCR_FILLERS = split_options("{name} Ltd|{name}|Thank you|Keep dry|Open daily|{name} Street|WELCOME|Page 1")
OCR_CAPTIONS = split_options(
    "A white card with black text on it.|A label with some writing on it.|A sign on a wall.|"
    "A piece of paper with printed text.|A screenshot of a page with text."
)
