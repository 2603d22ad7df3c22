"""Making shorter chats of one that is too long. Each is rendered afresh, and opens with the system messages."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from itertools import pairwise, takewhile

from hf_packing.core import columns as c
from hf_packing.planning.prefixes import common_length
from hf_packing.templates.chat.messages import Message
from hf_packing.templates.encoding import Encoding, Example
from hf_packing.templates.limits import too_long


class LongChat:
    """A chat as steps, which are never cut: an answer, with the question before it and the results of its calls.

    ``encode`` makes an example of the messages with the given indices.
    Both methods return the examples, and how many tokens of ``whole`` are in none of them.
    """

    def __init__(
        self,
        messages: list[Message],
        trained: set[int],
        whole: Example,
        encode: Callable[[list[int]], Example],
        limit: int,
    ) -> None:
        end = max(trained) + 1  # nothing is trained after that, but a call keeps its results
        while end < len(messages) and messages[end]["role"] == "tool":
            end += 1
        self.has_loose_end, messages = end < len(messages), messages[:end]
        self.roles: list[str] = [message["role"] for message in messages]
        self.whole = whole
        self.limit = limit
        self.opening = list(takewhile(lambda index: self.roles[index] == "system", range(len(messages))))
        starts = [index for index in range(len(self.opening) + 1, len(messages)) if self._begins_a_step(index)]
        self.steps = [range(*edges) for edges in pairwise([len(self.opening), *starts, len(messages)])]
        self._piece = cache(lambda first, stop: encode(self._indices(first, stop)))

    def keep_last(self) -> tuple[list[Example], int]:
        if len(self.whole) <= self.limit:
            return [self.whole], 0
        stop = len(self.steps)
        first = bisect_left(range(stop), True, key=lambda step: self._fits(step, stop))
        if first == stop:
            return [], len(self.whole)
        # A chat that begins with a question is whole, so that is worth a few steps.
        at_a_question = (step for step in range(first, stop) if self._asks(step) and self._fits(step, stop))
        piece = self._piece(next(at_a_question, first), stop)
        return [piece], max(0, len(self.whole) - len(piece))

    def split(self) -> tuple[list[Example], int]:
        examples, lost, first = [], 0, 0
        while first < len(self.steps):
            stop = self._end_of_piece(first)
            piece = self._piece(first, stop)
            if len(piece) <= self.limit and piece.is_trained():
                examples.append(piece)
            else:  # its opening is in the other pieces too
                repeated = common_length(piece.columns[c.INPUT_IDS], self.whole.columns[c.INPUT_IDS]) if first else 0
                lost += len(piece) - repeated
            first = stop
        if self.has_loose_end:
            lost += max(0, len(self.whole) - len(self._piece(0, len(self.steps))))
        return examples, min(lost, len(self.whole))

    def _end_of_piece(self, first: int) -> int:
        """After the last step that fits, or before the last question that does. One step, if even that is too long."""
        count, reach = len(self.steps), 1
        while first + reach < count and self._fits(first, first + reach):  # so that no trial is much over the limit
            reach *= 2
        stops = range(first + 1, min(first + reach, count) + 1)
        last = first + max(1, bisect_left(stops, True, key=lambda stop: not self._fits(first, stop)))
        at_a_question = (s for s in range(last, first, -1) if (s == count or self._asks(s)) and self._fits(first, s))
        return next(at_a_question, last)

    def _begins_a_step(self, index: int) -> bool:
        role, before = self.roles[index], self.roles[index - 1]
        answers = (later for later in self.roles[index:] if later in ("assistant", "tool"))
        if next(answers, None) != "assistant":  # a result stays with its call, and a last question with what precedes
            return False
        return before in ("assistant", "tool") and (role != "assistant" or before == "tool")

    def _asks(self, step: int) -> bool:
        return self.roles[self.steps[step].start] != "assistant"

    def _indices(self, first: int, stop: int) -> list[int]:
        """A piece that begins amid a run of calls repeats the question that they serve."""
        asked = next((step for step in range(first, -1, -1) if self._asks(step)), first)
        question = takewhile(lambda index: self.roles[index] != "assistant", self.steps[asked]) if asked < first else ()
        return [*self.opening, *question, *range(self.steps[first].start, self.steps[stop - 1].stop)]

    def _fits(self, first: int, stop: int) -> bool:
        return len(self._piece(first, stop)) <= self.limit


def shortened(chats: list[LongChat], splits: bool, has_markers: bool) -> Encoding:
    """The examples of one row. Raises ``RowError`` if nothing of it fits."""
    results = [chat.split() if splits else chat.keep_last() for chat in chats]
    examples = [example for kept, _ in results for example in kept]
    if not examples:
        raise too_long(max(len(chat.whole) for chat in chats), "max_length", chats[0].limit, "drop")
    return Encoding(examples, sum(lost for _, lost in results), has_markers)
