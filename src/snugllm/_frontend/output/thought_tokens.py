"""How much of a sequence was thought, for a reply's usage."""

from snugllm._frontend.input_processor import InputProcessor
from snugllm._frontend.output.sequence import SequenceOutput
from snugllm._frontend.text.markup import Thinking


def count_thought_tokens(sequence: SequenceOutput, processor: InputProcessor) -> int:
    """With the markers around the thoughts. It is 0 for a model whose markers are no tokens of their own."""
    markup, token_id = processor.markup, processor.tokenizer.token_id
    if markup.thoughts is None:
        return 0
    opener, closer = token_id(markup.thoughts.opener), token_id(markup.thoughts.closer)
    call = token_id(markup.calls.opener) if markup.calls else None
    count, in_thought = 0, markup.thinking(sequence.request.prompt_token_ids) is Thinking.BEGUN
    for token in sequence.token_ids:
        in_thought = token == opener or (in_thought and token != call)
        count += in_thought
        in_thought = in_thought and token != closer
    return count
