"""Short film reviews, put together from phrases. The reference labels are float32's."""

import random

_SUBJECTS = (
    *("the film", "this sequel", "the script", "her performance", "the last act", "the score"),
    *("the camera work", "his direction", "the dialogue", "the opening scene", "the cast"),
    *("this remake", "the plot", "the ending", "the villain", "the editing"),
)
_VERDICTS = (
    *("is a delight", "never puts a foot wrong", "stays with you for days", "is warm and funny"),
    *("earns every tear", "is better than it had to be", "has real charm", "is quietly superb"),
    *("is a mess", "drags badly", "wastes a fine idea", "is dull and far too long"),
    *("makes no sense at all", "feels cheap", "is hard to sit through", "falls flat"),
    *("is about what you expect", "has its moments", "tries very hard", "is not for everyone"),
    *("is strange", "takes its time", "could have been worse", "is loud"),
)
_OPENINGS = ("", "", "", "honestly, ", "for the most part ", "to my surprise, ", "once again ")
_LINKS = (", but ", ", and ", ", though ", "; ", ", even if ")


def reviews(count, seed):
    """Those of an odd seed and those of an even one have no review in common."""
    draw, found = random.Random(seed), {}
    while len(found) < count:
        clauses = [f"{draw.choice(_SUBJECTS)} {draw.choice(_VERDICTS)}" for _ in range(2)]
        text = draw.choice(_OPENINGS) + draw.choice(_LINKS).join(clauses[: draw.choice((1, 2, 2))])
        if sum(text.encode()) % 2 == seed % 2:
            found[f"{text.capitalize()}."] = None
    return list(found)
