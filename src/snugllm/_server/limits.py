"""What clients may ask of the server. Each is well above what real clients send."""

# All together
MAX_CONNECTIONS = 2**15
MAX_HELD_BYTES = 4 * 2**30  # of bodies, prompts, media and replies, as budget.py counts them
MAX_ADAPTERS = 1024

# Each request
MAX_HEAD_BYTES = 2**16
MAX_HEADERS = 256
MAX_HEAD_SECONDS = 90  # from connecting, or from the last reply
MAX_UNREAD_SECONDS = 600  # for which a client may read none of its reply
MAX_BODY_BYTES = 32 * 2**20
MAX_UPLOAD_SECONDS = 600
MAX_JSON_VALUES = 2**21
MAX_JSON_PARTS = 2**19  # keys, strings, lists and objects, which cost far more than numbers
MAX_JSON_DEPTH = 64
MAX_SEQUENCES = 4096  # prompts times n
MAX_PROMPT_TOKENS = 2**22  # of all sequences together
MAX_PROMPT_LOGPROBS = 2**22  # prompt tokens times one more than the alternatives
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_LISTED_TOKENS = 1024  # in logit_bias, and in stop_token_ids
MAX_MESSAGES = 2**15  # a chat template takes about 0.1 ms for each
MAX_INPUT_ITEMS = 4 * MAX_MESSAGES  # in /v1/responses, where several make one message
MAX_TOOLS = 1024
MAX_TOKENIZED = 2**20  # tokens, in /tokenize

# Output that waits for the client, in tokens. A logprob takes the memory of several.
MAX_UNSENT_WHOLE = 2**23
MAX_UNSENT_STREAMED = 2**20
TOKENS_PER_LOGPROB = 4
