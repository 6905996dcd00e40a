"""One pin for trials that ran with different settings."""

import json
from collections import Counter
from collections.abc import Sequence

from trialyard.domain.jobs.pins import EvaluationPin, Variant, differences

_MAX_VALUES = 20


def merge_pins(counted: Sequence[tuple[EvaluationPin, int]]) -> EvaluationPin:
    """Return the pin that most trials ran under, with what `varied`. Each pin comes with its number of trials."""
    pins, trials = zip(*sorted(counted, key=lambda each: -each[1]), strict=True)
    varied = {}
    for field, values in differences(pins):
        uses = Counter[str]()
        for value, count in zip(values, trials, strict=True):
            uses[json.dumps(value, sort_keys=True)] += count
        varied[field] = [Variant(value=json.loads(text), trials=count) for text, count in uses.most_common(_MAX_VALUES)]
    commonest: EvaluationPin = pins[0]
    return commonest.model_copy(update={"varied": varied})
