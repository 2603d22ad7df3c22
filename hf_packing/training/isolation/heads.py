"""What kind of head a model has, by the classes that transformers declares for each task."""

from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from hf_packing.training.isolation.parts import ModelOrConfig, config_of, unwrap

_ONE_OUTPUT_PER_ROW = ("MultipleChoice", "QuestionAnswering", "NextSentence", "ForPreTraining")


def is_classifier(given: ModelOrConfig) -> bool:
    """Whether it gives one class, or one score, for an example."""
    return any("SequenceClassification" in name for name in _names(given))


def is_masked_lm(given: ModelOrConfig) -> bool:
    has_the_head = not set(_names(given)).isdisjoint(MODEL_FOR_MASKED_LM_MAPPING_NAMES.values())
    return has_the_head and not config_of(given).is_encoder_decoder


def shifts_labels(given: ModelOrConfig, causal: bool) -> bool:
    """Whether its loss predicts each label from the token before."""
    return causal and not any("Classification" in name for name in _names(given))


def head_for_whole_rows(given: ModelOrConfig) -> str | None:
    """The name of a head whose outputs cannot be had for each example of a pack."""
    return next((name for name in _names(given) if any(task in name for task in _ONE_OUTPUT_PER_ROW)), None)


def _names(given: ModelOrConfig) -> list[str]:
    """Those of the model's class and its bases, or those that a config gives."""
    model = unwrap(given)
    if isinstance(model, PreTrainedModel):
        return [base.__name__ for base in type(model).__mro__]
    return list(config_of(given).architectures or ())
