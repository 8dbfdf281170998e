"""Streams a reply from a server with OpenAI's client, and runs the tools that the model calls.

pip install openai
snugllm serve google/gemma-4-E2B-it
python examples/streaming_client.py [URL]
"""

import json
import sys

from openai import OpenAI

GET_WEATHER = {
    "name": "get_weather",
    "description": "Get the weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "City name"}},
        "required": ["city"],
    },
}


def get_weather(city):
    print(f"[get_weather({city!r})]")
    return "21"


def stream_reply(client, messages):
    """Prints the text as it comes, and returns the whole message."""
    model = client.models.list().data[0].id
    tools = [{"type": "function", "function": GET_WEATHER}]
    with client.chat.completions.stream(model=model, messages=messages, tools=tools, temperature=0) as stream:
        for event in stream:
            if event.type == "content.delta":
                print(event.delta, end="", flush=True)
        return stream.get_final_completion().choices[0].message


url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"
with OpenAI(base_url=url, api_key="none") as client:
    messages = [{"role": "user", "content": "What is the weather in Lima?"}]
    while (message := stream_reply(client, messages)).tool_calls:
        messages.append(message)
        for call in message.tool_calls:
            result = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
print()
