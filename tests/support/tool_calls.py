"""Tools, and chat templates that mark calls as Qwen's and Llama's do."""

import json

from tests.support.serving import byte_tokenizer


def _tool(name, **properties):
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    return {"type": "function", "function": {"name": name, "parameters": schema}}


TOOLS = [
    _tool("weather", city={"enum": ["Paris", "Zürich {}"]}),
    _tool("count", to={"type": "integer", "minimum": 1, "maximum": 9}),
]


def _template(call):
    return (
        "{{ bos_token }}{% for each in tools or [] %}{{ each.function.name }} {% endfor %}"
        "{% for each in messages %}{{ each.role }}: {{ each.content }}"
        "{% for call in each.tool_calls or [] %}" + call + "{% endfor %}{{ '\\n' }}{% endfor %}"
        "assistant: {% if enable_thinking %}<think>{{ '\\n' }}{% endif %}"
    )


_NAME, _ARGUMENTS = '{"name": "{{ call.function.name }}", ', "{{ call.function.arguments | tojson }}}"
QWEN = _template(f'<tool_call>{_NAME}"arguments": {_ARGUMENTS}</tool_call>')
QWEN_XML = _template("<tool_call><function={{ call.function.name }}></function></tool_call>")
LLAMA = _template(f'<|start_header_id|>{_NAME}"parameters": {_ARGUMENTS}')


def marked_tokenizer(template):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.chat_template = template
    return tokenizer


def calls_in(message):
    return [(each.function.name, json.loads(each.function.arguments)) for each in message.tool_calls or ()]
