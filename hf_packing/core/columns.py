"""The column names and drop reasons that the layers share."""

IGNORE = -100

INPUT_IDS = "input_ids"
LABELS = "labels"
POSITION_IDS = "position_ids"
ATTENTION_MASK = "attention_mask"
SEQ_LENGTHS = "seq_lengths"
TARGET_SEQ_LENGTHS = "target_seq_lengths"
#: How many examples each bundle of a row has. A bundle's examples are kept or dropped together, in one pack.
BUNDLE_SIZES = "bundle_sizes"
#: What each token's loss is multiplied by. It stands at the same place as the token's label.
LOSS_WEIGHTS = "loss_weights"
TOKEN_TYPE_IDS = "token_type_ids"
#: Zeros in these switch off the loss at that token.
LOSS_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask", "loss_masks", "response_mask")
#: Their names alone say that they have a value for each token.
ALWAYS_PER_TOKEN = (INPUT_IDS, LABELS, *LOSS_MASKS, LOSS_WEIGHTS, TOKEN_TYPE_IDS, "special_tokens_mask")
#: These say where a row's examples lie. They are read, and then written anew.
BOUNDARIES = (ATTENTION_MASK, POSITION_IDS, SEQ_LENGTHS, TARGET_SEQ_LENGTHS, BUNDLE_SIZES)
#: A raw column of such a name would be taken for a part of the encoding.
READ_BY_NAME = frozenset((*ALWAYS_PER_TOKEN, *BOUNDARIES))

#: The name of the source from which ``mix`` took the row.
MIXED_FROM = "mixed_from"
#: An example's images, as the bytes or the paths of their files.
IMAGES = "encoded_images"
#: For each token: 0 in text, 1 where an image begins, and 2 in the rest of an image.
IMAGE_TOKENS = "image_tokens"
IMAGE_START, IN_IMAGE = 1, 2
#: Packs keep these for each example without being asked. The number is how deep the lists of one example's value nest.
KEPT_BY_NAME = {MIXED_FROM: 0, IMAGES: 1}

IS_FILLER = "is_filler"
BUCKET_LENGTH = "bucket_length"
BUCKET_TARGET_LENGTH = "bucket_target_length"
BUCKET_SIZE = "bucket_size"
#: These have one value for a whole bucket.
BUCKET_SHAPES = (BUCKET_LENGTH, BUCKET_TARGET_LENGTH, BUCKET_SIZE)

DROP_REASON = "drop_reason"
TRUNCATED_TOKENS = "truncated_tokens"
HAS_MARKERS = "has_markers"
ENCODED_WITH = "encoded_with"
#: JSON: the names that were ``ignored``, and the two counts below.
REMARKS = "encoding_remarks"
STRIPPED_REASONING = "stripped_reasoning"
ADDED_STOP_TOKENS = "added_stop_tokens"
#: Why ``load_rows`` could not read a line.
READ_ERROR = "read_error"
#: What is noted about each row on its way in. ``pack`` and ``bucket`` move these into the report.
NOTES = (DROP_REASON, TRUNCATED_TOKENS, HAS_MARKERS, ENCODED_WITH, REMARKS, READ_ERROR)

TOO_LONG = "too_long"
#: Followed by the name of a limit other than those on tokens.
OVER_LIMIT = "over"
NO_SUPERVISED_TOKENS = "no supervised tokens"
EMPTY = "empty input_ids"
EMPTY_TARGET = "empty target"
NO_SIZE = "no usable size"
#: Followed by the file, the line and the fault.
UNREADABLE = "unreadable"
DROPS_CALLS = "template drops tool calls"
DROPS_RESULTS = "template drops tool results"
NEEDS_WEIGHTS = "a message has a weight other than 0 or 1: pass loss_weights=True to the template"
CUTS_IMAGES = "too_long, and a cut would part an image from its chat"
LAST_BATCH = "short last batch"

OVERFLOW_POLICIES = ("drop", "truncate", "split", "error")
#: A chat template has these as well.
TURN_POLICIES = ("truncate_turns", "keep_last_turns", "split_turns")
