"""The bodies of requests. A field that is not here is refused, and null stands for a field's default."""

import functools
import reprlib
from typing import Annotated, Any, Literal, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from stretto._server import limits
from stretto._server.errors import ApiError

T = TypeVar("T")
# Without `fail_fast`, a long list of wrong items would make an error for each.
Many = Annotated[list[T], Field(fail_fast=True)]
Some = Annotated[list[T], Field(fail_fast=True, min_length=1)]
Batch = Annotated[list[T], Field(fail_fast=True, min_length=1, max_length=limits.MAX_PROMPTS)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_LENGTH)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
Prompts = str | Some[TokenId] | Batch[str] | Batch[Some[TokenId]]


@functools.cache
def _names_in(kind: type[BaseModel]) -> frozenset[str]:
    return frozenset(each.alias or name for name, each in kind.model_fields.items())


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """It also keeps just one unknown field, so that a million of them make one error."""
        if not isinstance(given, dict):
            return given
        fields = _names_in(cls)
        unknown = next((key for key, value in given.items() if value is not None and key not in fields), None)
        return {key: given[key] for key in (*fields, unknown) if given.get(key) is not None}


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class JsonSchema(Body):
    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = True  # The schema is always enforced.


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class ModelBody(Body):
    model: str | None = None
    user: str = ""  # It is ignored.


class GenerationBody(ModelBody):
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=limits.MAX_SAMPLES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1
    logit_bias: Annotated[
        dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]],
        Field(max_length=limits.MAX_LISTED_TOKENS, fail_fast=True),
    ] = {}
    stop: Stop | Annotated[Many[Stop], Field(max_length=limits.MAX_STOPS)] = []
    stop_token_ids: Annotated[Many[TokenId], Field(max_length=limits.MAX_LISTED_TOKENS)] = []
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")


class CompletionBody(GenerationBody):
    prompt: Prompts
    max_tokens: Count = 16
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: Literal[1] = 1


class TextPart(Body):
    type: Literal["text"]
    text: str


class FunctionCall(Body):
    name: str
    arguments: str
    parsed_arguments: Any = None  # The `openai` package adds it to a message that it has parsed.


class ToolCall(Body):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall
    index: int = 0


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[TextPart] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[Many[ToolCall], Field(max_length=limits.MAX_TOOLS)] | None = None
    tool_call_id: str | None = None
    # Clients send these back as part of an earlier answer, and they are ignored.
    annotations: Any = None
    parsed: Any = None


class Function(Body):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False


class Tool(Body):
    type: Literal["function"]
    function: Function


class FunctionName(Body):
    name: Name


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


class TemplateOptions(Body):
    enable_thinking: bool | None = None


class ChatBody(GenerationBody):
    messages: Annotated[Some[Message], Field(max_length=limits.MAX_MESSAGES)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Annotated[Many[Tool], Field(max_length=limits.MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["low", "medium", "high"] | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    store: Literal[False] = False


class EncodingBody(ModelBody):
    prompt_name: str | None = None
    truncate: bool = False


class EmbeddingBody(EncodingBody):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None


class RerankBody(EncodingBody):
    query: str
    documents: Batch[str]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = False


B = TypeVar("B", bound=Body)


def parsed(kind: type[B], content: bytes) -> B:
    try:
        given = pydantic_core.from_json(content, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"The body must be JSON in UTF-8, but is not: {error}.") from None
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise _explained(given, error.errors(include_url=False)) from None


def _path_in(given: Any, error: pydantic_core.ErrorDetails) -> list[int | str]:
    """The location of an error, without the names that pydantic gives to the branches of a union."""
    path, is_missing = [], error["type"] == "missing"
    for step in error["loc"][:-1] if is_missing else error["loc"]:
        if step in given if isinstance(given, dict) else isinstance(given, list) and isinstance(step, int):
            given = given[step]
            path.append(step)
    return [*path, error["loc"][-1]] if is_missing else path


def _explained(given: Any, errors: list[pydantic_core.ErrorDetails]) -> ApiError:
    """Each branch of a union has an error. The branch that the client meant is the one that got furthest."""

    def progress(error: pydantic_core.ErrorDetails) -> tuple[bool, int, bool]:
        return error["type"] == "too_long", len(_path_in(given, error)), not error["type"].endswith("_type")

    error = max(errors, key=progress)
    path = _path_in(given, error)
    if not path:
        return ApiError(f"The body is {reprlib.repr(given)}, but must be a JSON object.")
    name = "".join(f"[{each}]" if isinstance(each, int) else f".{each[:64]}" for each in path)[1:]
    if error["type"] == "missing":
        return ApiError(f"`{name}` is missing, but is required.", name)
    if error["type"] == "extra_forbidden":
        message = f"`{name}` is not an option that this server implements. Leave it out."
        return ApiError(message, name, code="unsupported_parameter")
    return ApiError(f"`{name}` is {reprlib.repr(error['input'])}, which is not valid. {error['msg']}.", name)
