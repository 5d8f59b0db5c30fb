"""A checkpoint's chat template, rendered in transformers' Jinja sandbox."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

import tokenizers

from fusegraph.errors import RequestRejected
from fusegraph.text import turns
from fusegraph.text.answer_format import THINK, THOUGHT_TAGS, AnswerFormat, Thinking, ThoughtTags
from fusegraph.text.control_tokens import ControlTokens, Marker
from fusegraph.text.formats.registry import CALL_FORMATS, detect_call_format, shows_tools
from fusegraph.text.pieces import border_tokens
from fusegraph.text.response_template import ResponseTemplate
from fusegraph.text.tool_prompt import SPELLED_FORMAT, TemplateMessage, describe_tools, spell_out

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_EFFORTS: tuple[Effort, ...] = get_args(Effort)
# The variables that turn reasoning on or off, and how a template's source shows that it has one.
_THINKING_SWITCHES = {"enable_thinking": r"\benable_thinking\b", "thinking": r"(?<![.\w])thinking is (not )?defined"}
_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def load_renderer() -> Callable[..., Any]:
    """Imports transformers' renderer. That takes a second or more, which a server spends while its engine starts."""
    from transformers.utils.chat_template_utils import render_jinja_template

    return render_jinja_template


@dataclass(frozen=True)
class Chat:
    """A conversation, with the options that its template is rendered with."""

    messages: Sequence[TemplateMessage]
    tools: Sequence[Mapping[str, Any]] = ()  # in OpenAI's form
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: Effort | None = None
    system_in_place: bool = False  # a later system message is never moved to the start, where it would spoil the cache
    constrained: bool = False  # a grammar will hold the answer, so the model must be told of a markup that has one


@dataclass(frozen=True)
class Rendered:
    """A chat's prompt as text, and what the template has told the model about its answer."""

    text: str
    answer_format: AnswerFormat  # its markup, without the request's tools
    typed: tuple[int, ...] = ()  # a position inside each control token that is the client's text, not the template's


class ChatTemplate:
    """Turns a chat into a prompt's text."""

    def __init__(
        self,
        source: str,
        special_tokens: Mapping[str, str],
        tool_source: str | None = None,
        added_tokens: Iterable[tokenizers.AddedToken] = (),
        response_template: Any = None,
    ) -> None:
        """`tool_source` is a second template, for chats with tools. The last two are the tokenizer's."""
        self._reserved = {"messages", *inspect.signature(load_renderer()).parameters}
        self._plain = _Source(source, special_tokens)
        self._with_tools = _Source(tool_source, special_tokens) if tool_source else self._plain
        written = [source, tool_source or "", *special_tokens.values(), *self._with_tools.call_format.tags]
        written.append(str(response_template).replace("\\", ""))
        added, template_text = list(added_tokens), "\n".join(written)
        self.control, self.borders = ControlTokens(added, template_text), border_tokens(added, template_text)
        # A known call format comes first: it has a grammar, and passes arguments on as they arrive.
        is_needed = response_template is not None and self._with_tools.format_name is None
        self._response_template = ResponseTemplate(response_template, self.control.texts) if is_needed else None

    def render(self, chat: Chat) -> Rendered:
        if not chat.messages:
            raise RequestRejected("messages is empty; it needs at least one message.", "messages")
        if taken := sorted(self._reserved & chat.variables.keys()):
            raise RequestRejected(f"chat_template_kwargs cannot set {taken[0]}. Leave it out.", "chat_template_kwargs")
        source, marker = self._with_tools if chat.tools else self._plain, Marker(self.control)
        messages, tools = [marker.message(each) for each in chat.messages], marker.value(list(chat.tools))
        variables = source.effort_variables(chat.reasoning_effort) | marker.value(chat.variables)
        described = None if chat.constrained else self._response_template
        reads_calls = described is not None and "tool_calls" in described.fields and shows_tools(source.text)
        if chat.tools and not reads_calls:
            described = None
        try:
            chat = replace(chat, messages=messages, tools=tools, variables=variables)
            chat = source.fit(chat, own_calls=reads_calls or source.format_name is not None)
            marked = source.render(chat)
            thinking = _thinking(source.thought, chat, marked) if source.thought else "no"
        except Exception as error:  # a template is a program, and can fail in any way
            cause, _ = self.control.unmark(str(error))
            message = f"The model's chat template refused the messages: {cause[:300]}"
            raise RequestRejected(message, "messages") from None
        text, typed = self.control.unmark(marked)
        form = AnswerFormat(thinking, call_format=source.format_name or SPELLED_FORMAT, thought=source.thought or THINK)
        if described:
            thinking = "open" if described.opens_thought(marked) else "may"
            form = replace(form, thinking=thinking, response_template=described)
        return Rendered(text, form, typed)


class _Source:
    """One Jinja template. What it takes is found by trying small chats on it."""

    def __init__(self, text: str, special_tokens: Mapping[str, str]) -> None:
        self.text, self.format_name = text, detect_call_format(text)
        self.call_format = CALL_FORMATS[self.format_name or SPELLED_FORMAT]
        self.thought = next((tags for tags in THOUGHT_TAGS if tags.start in text or tags.end in text), None)
        self._special_tokens = dict(special_tokens)

    def render(self, chat: Chat) -> str:
        (text,), _ = load_renderer()(
            [[dict(message) for message in chat.messages]],
            tools=list(chat.tools) or None,
            chat_template=self.text,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            **(self._special_tokens | dict(chat.variables)),
        )
        return str(text)

    def fit(self, chat: Chat, own_calls: bool) -> Chat:
        """Rewrites the chat in a form that this template neither refuses nor drops a part of.

        Without `own_calls`, the template's way of writing calls cannot be parsed, so tools and calls are spelled out.
        """
        messages: list[TemplateMessage]
        messages = [{**each, "role": "system"} if each.get("role") == "developer" else each for each in chat.messages]
        tools, most_calls = chat.tools, max(len(each.get("tool_calls") or ()) for each in messages)
        if not own_calls and (tools or most_calls or any(each.get("role") == "tool" for each in messages)):
            messages, tools = spell_out(messages, tools), ()
        elif most_calls:
            messages = self._fit_calls(messages, most_calls)
        if tools and not shows_tools(self.text):
            messages, tools = describe_tools(messages, tools, self.call_format.example), ()
        if chat.system_in_place and not self._takes_later_system:
            messages = turns.later_system_as_user(messages)
        systems = [at for at, each in enumerate(messages) if each.get("role") == "system"]
        has_results = any(each.get("role") == "tool" for each in messages)
        if systems and (not self._takes_system or (has_results and self._drops_system_after_result)):
            messages = turns.no_system_message(messages)
        elif systems and systems != [0] and not self._takes_later_system:
            messages = turns.one_system_message(messages)
        if not self._takes_repeated_roles:
            messages = turns.alternating(messages)
        if has_results and not self._takes_user_after_result:
            messages = turns.answered_results(messages)
        return replace(chat, messages=messages, tools=tools)

    def _fit_calls(self, messages: list[TemplateMessage], most_calls: int) -> list[TemplateMessage]:
        if self._no_arguments != {}:
            messages = turns.arguments_as_text(messages)
        if most_calls > 1 and not self._takes_several_calls:
            messages = turns.one_call_a_turn(messages)
        return self.call_format.fit_history(messages)

    def effort_variables(self, effort: Effort | None) -> dict[str, Any]:
        """The template's own settings that come closest to the effort. It may have none."""
        if effort is None:
            return {}
        variables: dict[str, Any] = dict.fromkeys(self._thinking_switches, effort != "none")
        if self._efforts and all(variables.values()):
            wanted = _EFFORTS.index(effort)  # of two that are as close, the higher one
            variables["reasoning_effort"] = min(
                self._efforts[::-1], key=lambda each: abs(_EFFORTS.index(each) - wanted)
            )
        return variables

    @cached_property
    def _thinking_switches(self) -> list[str]:
        return [name for name, pattern in _THINKING_SWITCHES.items() if re.search(pattern, self.text)]

    @cached_property
    def _efforts(self) -> list[Effort]:
        if not re.search(r"\breasoning_effort\b", self.text):
            return []
        known = [each for each in _EFFORTS if each in (self.call_format.efforts or _EFFORTS)]
        return [each for each in known if self._try([_turn("user")], reasoning_effort=each) is not None]

    @cached_property
    def _takes_system(self) -> bool:
        return self._try([_turn("system"), _turn("user")]) is not None

    @cached_property
    def _takes_later_system(self) -> bool:
        roles = "system", "system", "user", "assistant", "system", "user"
        text = self._try([_turn(role, f"text-{at}") for at, role in enumerate(roles)]) or ""
        return all(f"text-{at}" in text for at in range(len(roles)))

    @cached_property
    def _takes_repeated_roles(self) -> bool:
        return self._try([_turn("user"), _turn("user")]) is not None

    @cached_property
    def _takes_several_calls(self) -> bool:
        return "f2f" in (self._try(_calling(2, self._no_arguments)[:-1]) or "")

    @cached_property
    def _takes_user_after_result(self) -> bool:
        return self._try([*_calling(1, self._no_arguments), _turn("user")]) is not None

    @cached_property
    def _drops_system_after_result(self) -> bool:
        """Mistral Nemo's template writes the system message only if the last message is the user's."""
        text = self._try([_turn("system", "text-0"), *_calling(1, self._no_arguments)])
        return text is not None and "text-0" not in text

    @cached_property
    def _no_arguments(self) -> dict[str, Any] | str:
        """A call's arguments in the form that this template takes: most want an object, but DeepSeek's want JSON."""
        return "{}" if self._try(_calling(1, {})) is None and self._try(_calling(1, "{}")) else {}

    def _try(self, messages: Sequence[TemplateMessage], **variables: Any) -> str | None:
        try:
            return self.render(Chat(messages, variables=variables))
        except Exception:
            return None


def _turn(role: str, content: str = "Hello") -> dict[str, Any]:
    return {"role": role, "content": content}


def _calling(count: int, arguments: dict[str, Any] | str) -> list[dict[str, Any]]:
    """A question, an answer with that many calls, and the first one's result."""
    calls = [
        {"id": f"call0000{n}", "type": "function", "function": {"name": f"f{n}f", "arguments": arguments}}
        for n in range(1, count + 1)
    ]
    return [_turn("user"), _turn("assistant") | {"tool_calls": calls}, _turn("tool") | {"tool_call_id": "call00001"}]


def _thinking(tags: ThoughtTags, chat: Chat, prompt: str) -> Thinking:
    """Whether the answer to this prompt begins inside a thought, may begin with one, or has none."""
    if chat.continue_final_message:
        begun = chat.messages[-1]["content"]
        return "open" if begun.rfind(tags.start) > begun.rfind(tags.end) else "no"
    end = prompt.rstrip()
    return "open" if end.endswith(tags.start + tags.label) else "no" if end.endswith(tags.end) else "may"


def read_chat_template(
    folder: Path, tokenizer_config: Mapping[str, Any], added_tokens: Iterable[tokenizers.AddedToken]
) -> ChatTemplate | None:
    """Reads a checkpoint's template, if it has one. Its .jinja files win over tokenizer_config.json."""
    given = tokenizer_config.get("chat_template")
    sources = {each["name"]: each["template"] for each in given} if isinstance(given, list) else {"default": given}
    for name, file in ("default", "chat_template.jinja"), ("tool_use", "additional_chat_templates/tool_use.jinja"):
        if (folder / file).is_file():
            sources[name] = (folder / file).read_text("utf-8-sig")
    if not (source := sources.get("default")):
        return None
    tokens = {name: tokenizer_config[name] for name in _SPECIAL_TOKENS if name in tokenizer_config}
    texts = {name: token["content"] if isinstance(token, dict) else token for name, token in tokens.items()}
    return ChatTemplate(source, texts, sources.get("tool_use"), added_tokens, tokenizer_config.get("response_template"))
