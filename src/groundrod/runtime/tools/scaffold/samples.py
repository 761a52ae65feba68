"""Made-up data, on which a new task trains at once. Each function returns files by their names."""

import json
import random
from itertools import product

_DISTRICTS = {"centre": 90, "harbour": 50, "hills": 20, "suburb": 0}
_THINGS = ("film", "book", "meal", "room", "album", "service", "game", "show", "trip", "course")
_OPENINGS = ("the {} was", "i found this {}", "honestly, that {} is", "we all thought the {}")
_DEGREES = ("", "really ", "quite ", "simply ")
_VERDICTS = {
    "positive": ("wonderful", "great", "superb", "charming", "excellent", "delightful"),
    "negative": ("awful", "boring", "dreadful", "poor", "terrible", "disappointing"),
}
_PEOPLE = ("miller", "baker", "sailor", "teacher", "gardener", "doctor")
_DEEDS = ("finds", "paints", "carries", "mends", "sells", "hides")
_OBJECTS = ("lantern", "basket", "letter", "ladder", "kettle", "map")
_TIMES = ("In the evening the", "At dawn the", "The", "On Sunday the")


def table(name: str) -> dict[str, str]:
    """Flats, of which those that ask less than they are worth get sold."""
    draw, lines = random.Random(0), ["area,rooms,age,district,price,sold"]
    for _ in range(1500):
        area, age = draw.uniform(25, 140), draw.randrange(80)
        district = draw.choice([*_DISTRICTS])
        markup = draw.choice((-1, 1)) * draw.uniform(10, 50)
        price = 100 + 3 * area - age + _DISTRICTS[district] + markup
        known_age, sold = "" if draw.random() < 0.02 else age, "yes" if markup < 0 else "no"
        lines.append(f"{area:.1f},{1 + int(area // 30)},{known_age},{district},{price:.0f},{sold}")
    return {f"{name}.csv": "\n".join(lines) + "\n"}


def text(name: str) -> dict[str, str]:
    """Short reviews, and the vocabulary and shape of a BERT that is just large enough for them."""
    rows = [
        (f"{opening.format(thing)} {degree}{verdict}", label)
        for label, verdicts in _VERDICTS.items()
        for opening, thing, degree, verdict in product(_OPENINGS, _THINGS, _DEGREES, verdicts)
    ]
    rows = random.Random(0).sample(rows, 600)
    words = sorted({word for review, _ in rows for word in review.replace(",", " ,").split()})
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    shape = {
        "model_type": "bert",
        "vocab_size": len(vocabulary),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 128,
    }
    return {
        f"{name}.csv": "text,label\n" + "".join(f'"{review}",{label}\n' for review, label in rows),
        f"{name}_model/config.json": json.dumps(shape, indent=2) + "\n",
        f"{name}_model/vocab.txt": "\n".join(vocabulary) + "\n",
    }


def language(name: str) -> dict[str, str]:
    """Sentences of one pattern, which a small decoder learns to spell in seconds."""
    draw, words = random.Random(0), (_TIMES, _PEOPLE, _DEEDS, _OBJECTS)
    lines = ("{} {} {} a {}.\n".format(*map(draw.choice, words)) for _ in range(2000))
    return {f"{name}.txt": "".join(lines)}
