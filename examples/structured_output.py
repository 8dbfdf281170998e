"""Makes the model answer in JSON that follows a schema.

python examples/structured_output.py [MODEL]
"""

import json
import sys

from snugllm import LLM, SamplingParams, StructuredOutputsParams

CITY = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 20},
        "continent": {"enum": ["Africa", "America", "Asia", "Europe", "Oceania"]},
        "is_capital": {"type": "boolean"},
    },
    "required": ["name", "continent", "is_capital"],
    "additionalProperties": False,
}

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
llm = LLM(model)

params = SamplingParams(temperature=0, max_tokens=200, structured_outputs=StructuredOutputsParams(json=CITY))
(reply,) = llm.chat([{"role": "user", "content": "Describe Paris in JSON."}], params, use_tqdm=False)
print(json.loads(reply.outputs[0].text))
