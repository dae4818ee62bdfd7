"""Turns a conversation or a raw prompt into the engine's request, and a `Reply` that will read its tokens."""

import copy
import itertools
import logging
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, Self

from tidegate.chat import limits
from tidegate.chat.conversation import Conversation, Message
from tidegate.chat.formats import select_format
from tidegate.chat.history import check_arguments, repair, template_message, template_tool
from tidegate.chat.json_text import map_strings
from tidegate.chat.options import Options
from tidegate.chat.parsing.reply_parser import Phase, ReasoningMarkers, ReplyParser
from tidegate.chat.reasoning_cache import ReasoningCache
from tidegate.chat.reply import Reply
from tidegate.chat.structured_output.fields import answer_format
from tidegate.chat.structured_output.text_grammar import TextConstraint
from tidegate.chat.structured_output.workers import answer_grammar, constraint_grammar
from tidegate.chat.template import ChatTemplate
from tidegate.chat.tokenizer import ChatTokenizer, Runs
from tidegate.checkpoint.open import TextAssets
from tidegate.engine.messages import Constraints, Request
from tidegate.errors import TidegateError

BAN_LOGIT_BIAS = -1e4  # No model's logits can overcome this.
# Under a token limit, reasoning is closed in time to leave a quarter of it for the answer, within these bounds.
MIN_ANSWER_TOKENS, MAX_ANSWER_TOKENS = 256, 4096
MAX_CHARACTERS_PER_TOKEN = 16  # This is about four times the average of real text.


class PromptTooLong(TidegateError):
    def __init__(self, tokens: int, context: int, is_estimate: bool = False) -> None:
        super().__init__(
            f"This model's maximum context length is {context} tokens. However, your messages resulted in "
            f"{'about ' * is_estimate}{tokens} tokens, which leaves no room for a reply. Shorten them."
        )
        self.tokens, self.context = tokens, context


@dataclass(frozen=True)
class Defaults:
    """The server's settings. A request's own settings override them, and they override the checkpoint's."""

    options: Options = field(default_factory=Options)
    template_arguments: dict[str, Any] = field(default_factory=dict)
    template: str | None = None


@dataclass(frozen=True)
class _Prompt:
    text: str  # Control tokens that the client's text spells out are escaped in it.
    fingerprint: bytes  # the conversation's key in the reasoning cache
    phase: Phase  # the phase in which the reply starts


@lru_cache(maxsize=64)
def warn_once(message: str) -> None:
    logging.getLogger("tidegate").warning(message)


class Frontend:
    """Makes one model's requests. It is thread-safe. A long prompt takes a while, so call it outside the event loop."""

    def __init__(self, assets: TextAssets, defaults: Defaults, context: int, vocab: int) -> None:
        self.context = context
        self.assets = assets
        self.defaults = defaults
        self.template_source = source = defaults.template or assets.template or ""
        self._template = ChatTemplate(source) if source else None
        self._format = select_format(assets.chat_formats, source)
        self.supports_tools = self._format.supports_tools
        self.vocabulary = ChatTokenizer(assets, vocab, self._format)
        markers = self._format.reasoning
        has_reasoning = markers is not None and markers.end in source and markers.end in self.vocabulary.added
        self._reasoning_markers = markers if has_reasoning else None
        self._reasoning_cache = ReasoningCache()
        self._ids = itertools.count()
        self._cache_salt = b""

    def salted(self, cache_salt: bytes) -> Self:
        """Returns a view whose requests share cached prefixes and reasoning only with requests of the same salt."""
        view = copy.copy(self)
        view._cache_salt = cache_salt
        return view

    def next_request_id(self) -> int:
        return next(self._ids)

    def complete(
        self, prompt: str | list[int], options: Options, constraints: Constraints | None = None, add_bos: bool = True
    ) -> Reply:
        """Starts a raw completion. Token ids are taken as they are, and never get the model's BOS."""
        if isinstance(prompt, str):
            prompt = self._join_within_context(self.vocabulary.text_runs(prompt, add_bos), len(prompt))
        self.vocabulary.check(prompt[: self.context], "the prompt")  # A longer prompt is refused anyway.
        options = options.over(self.defaults.options).over(Options(max_tokens=options.default_completion_tokens))
        request = replace(self._request(prompt, options), constraints=constraints)
        if self._format.has_checkpoints_in_completions:
            request = replace(request, checkpoints=self._checkpoints("", prompt))
        return Reply(request, self._reply_vocabulary(options), options.stop)

    def completion_constraints(self, options: Options, response_schema: dict[str, Any] | None) -> Constraints | None:
        """This is apart from `complete`, so that all the prompts of a request share the work."""
        grammar = self._grammar(Conversation([], answer_schema=response_schema), options)
        return None if grammar is None else Constraints(grammar)

    def chat(self, conversation: Conversation, options: Options) -> Reply:
        options = options.over(self.defaults.options)
        prompt = self._render(conversation)
        tokens = self._join_within_context(self.vocabulary.chat_runs(prompt.text, self._cache_salt), len(prompt.text))
        request = self._request(tokens, options)
        request = replace(
            request,
            checkpoints=self._checkpoints(prompt.text, tokens),
            constraints=self._constraints(conversation, options, request.max_tokens, prompt.phase),
        )
        tools = {tool.full_name: tool.parameters or {} for tool in conversation.tools}
        if tools and conversation.tool_choice.mode == "none":
            tools = {}
            if (call_start := self.vocabulary.added.get(self._format.call_tokens["call_start"])) is not None:
                request.sampling.logit_bias[call_start] = BAN_LOGIT_BIAS
        return Reply(
            request,
            self._reply_vocabulary(options),
            options.stop,
            partial(ReplyParser, self._format.answer_parser, tools, self._reasoning_markers, prompt.phase),
            stop_loops=options.stop_loops is not False and not options.ignore_eos,
            one_call=not conversation.tool_choice.parallel,
            on_end=partial(self._reasoning_cache.keep, self._cache_salt, prompt.fingerprint),
        )

    def render(self, conversation: Conversation) -> str:
        return self.vocabulary.unquote(self._render(conversation).text)

    def tokenize(self, conversation: Conversation) -> Runs:
        return self.vocabulary.chat_runs(self._render(conversation).text, self._cache_salt)

    def count_tokens(self, conversation: Conversation) -> int:
        return sum(map(len, self.tokenize(conversation)))

    def _checkpoints(self, rendered: str, tokens: list[int]) -> tuple[int, ...]:
        return self._format.checkpoints(tokens, self.vocabulary.message_ends(rendered, tokens), self.vocabulary.decode)

    def _reply_vocabulary(self, options: Options) -> ChatTokenizer:
        return self.vocabulary if options.skip_special_tokens else self.vocabulary.showing_special_tokens()

    def _render(self, conversation: Conversation) -> _Prompt:
        if self._template is None:
            raise TidegateError("This checkpoint has no chat template; use completions, or give --chat-template.")
        self._check(conversation)
        markers = self._reasoning_markers
        messages, fingerprint = self._reasoning_cache.restore(self._cache_salt, repair(conversation.messages, markers))
        unfinished = messages.pop() if conversation.ending == "continue" else None
        text = self._format.finish_prompt(self._template.render(self._template_variables(conversation, messages)))
        if markers is None:
            content = "" if unfinished is None else self.vocabulary.quote(unfinished.content)
            return _Prompt(text + content, fingerprint, Phase.ANSWER)
        if text.endswith(markers.start) and _lost_its_reasoning(messages):
            warn_once("A client sent earlier turns without their reasoning. The model may stop thinking.")
        # The phase is read from the template's output, since each template has its own switches for thinking.
        prompt = _Prompt(text, fingerprint, self._format.first_phase(text))
        if unfinished is None:
            return prompt
        return self._continue(prompt, unfinished, markers, has_content=bool(conversation.messages[-1].content))

    def _template_variables(self, conversation: Conversation, messages: list[Message]) -> dict[str, Any]:
        quoted = partial(map_strings, change=self.vocabulary.quote)
        thinking = {} if conversation.thinking is None else {"enable_thinking": conversation.thinking}
        # Showing every tool keeps the prefix cached, but is safe only if calls to the others can be forbidden.
        tools = conversation.tools if self._format.calls_start_with_token else conversation.callable_tools
        quoted_messages = [quoted(template_message(message)) for message in messages]
        return {
            **self.assets.template_defaults,
            **self.defaults.template_arguments,
            **thinking,
            **quoted(conversation.template_arguments),
            "bos_token": self.assets.bos or "",
            "eos_token": self.assets.eos or "",
            "messages": self._format.template_messages(quoted_messages),
            "tools": [quoted(template_tool(tool)) for tool in tools] or None,
            "add_generation_prompt": conversation.ending != "nothing",
        }

    def _continue(self, prompt: _Prompt, message: Message, markers: ReasoningMarkers, has_content: bool) -> _Prompt:
        """Appends the assistant's unfinished message. `has_content` is about the message as the client sent it."""
        reasoning, content = self.vocabulary.quote(message.reasoning), self.vocabulary.quote(message.content)
        opening = "" if prompt.phase is Phase.REASONING else markers.start + markers.after_start
        if content.lstrip().startswith(markers.start) and markers.end not in content:
            reasoning += content.lstrip().removeprefix(markers.start).lstrip(markers.after_start)
            return replace(prompt, text=prompt.text + opening + reasoning, phase=Phase.REASONING)
        if prompt.phase is Phase.ANSWER or (prompt.phase is Phase.UNDECIDED and not reasoning):
            return replace(prompt, text=prompt.text + content, phase=Phase.ANSWER if content else prompt.phase)
        if not has_content:
            return replace(prompt, text=prompt.text + opening + reasoning, phase=Phase.REASONING)
        closing = markers.before_end + markers.end + markers.after_end
        return replace(prompt, text=prompt.text + opening + reasoning + closing + content, phase=Phase.ANSWER)

    def _check(self, conversation: Conversation) -> None:
        messages, choice = conversation.messages, conversation.tool_choice
        if not messages:
            raise TidegateError("There are no messages; send at least one.")
        for tool in conversation.tools:
            limits.TOOL_NAME.check(len(tool.full_name), "tools")
        check_arguments(messages)
        if conversation.ending == "continue" and (messages[-1].role != "assistant" or messages[-1].calls):
            raise TidegateError("Only an assistant's message without tool calls can be continued.")
        if not self.supports_tools and (conversation.tools or any(message.calls for message in messages)):
            raise TidegateError(
                f"Tools cannot be used with {self.assets.name}: its chat template has no tool-call format that "
                "tidegate knows. Send no tools, or give another template with --chat-template."
            )
        if not isinstance(conversation.template_arguments.get("enable_thinking", True), bool):
            raise TidegateError("chat_template_kwargs.enable_thinking must be true or false.")
        declared = {tool.full_name for tool in conversation.tools}
        for name in choice.names or ():
            if name not in declared:
                raise TidegateError(f"tool_choice names {name!r}, which is not among the tools; declare it.")
        if choice.mode == "required" and not (declared if choice.names is None else choice.names):
            raise TidegateError("tool_choice requires a call, but there are no tools to call; declare one.")

    def _join_within_context(self, runs: Runs, characters: int) -> list[int]:
        """Joins a prompt's tokens. It stops early on a text that cannot fit, which could take a minute to encode."""
        prompt: list[int] = []
        for run in runs:
            prompt += run
            if len(prompt) > self.context and characters > MAX_CHARACTERS_PER_TOKEN * self.context:
                estimate = len(prompt) * characters // len(self.vocabulary.decode(prompt))
                raise PromptTooLong(max(estimate, len(prompt)), self.context, is_estimate=True)
            if len(prompt) > self.context:
                raise PromptTooLong(len(prompt) + sum(map(len, runs)), self.context)
        return prompt

    def _request(self, prompt: list[int], options: Options) -> Request:
        if not prompt:
            raise TidegateError("The prompt is empty; send at least one token.")
        if (room := self.context - len(prompt)) < 1:
            raise PromptTooLong(len(prompt), self.context)
        self.vocabulary.check(options.logit_bias, "logit_bias")
        self.vocabulary.check(options.stop_token_ids, "stop_token_ids")
        model_stops = frozenset() if options.ignore_eos else self.vocabulary.stop_tokens
        max_tokens = room if options.max_tokens in (None, -1) else min(options.max_tokens, room)
        if options.min_tokens > max_tokens:
            cause = "the context has room for" if max_tokens == room else "max_tokens allows"
            raise TidegateError(f"min_tokens is {options.min_tokens}, but {cause} only {max_tokens} tokens.")
        return Request(
            id=self.next_request_id(),
            prompt=prompt,
            max_tokens=max_tokens,
            min_tokens=options.min_tokens,
            sampling=options.sampling(self.assets.sampling, self.vocabulary.size),
            stop_tokens=model_stops | frozenset(options.stop_token_ids),
            logprobs=options.top_logprobs,
            is_cacheable=options.cache_prompt,
            cache_salt=self._cache_salt,
        )

    def _grammar(self, conversation: Conversation, options: Options) -> str | None:
        answer = answer_format(options, conversation.answer_schema)
        if not isinstance(answer, TextConstraint):
            grammar = answer_grammar(replace(conversation, answer_schema=answer), self._format, self.vocabulary.added)
        elif conversation.callable_tools:
            raise TidegateError(f"{answer.field} leaves no way to call a tool; drop it, or set tool_choice to none.")
        else:
            grammar = constraint_grammar(answer)
        if grammar is not None and options.ignore_eos:
            raise TidegateError("ignore_eos cannot be combined with a forced tool call or a response format.")
        return grammar

    def _constraints(
        self, conversation: Conversation, options: Options, max_tokens: int, phase: Phase
    ) -> Constraints | None:
        added = self.vocabulary.added
        grammar = self._grammar(conversation, options)
        markers = self._reasoning_markers
        if markers is None or phase is Phase.ANSWER:
            if grammar is not None and conversation.ending == "continue" and conversation.messages[-1].content:
                # The grammar would start a second answer in the middle of the first.
                raise TidegateError(
                    "A message cannot be continued under a forced tool call or a response format; drop one."
                )
            return None if grammar is None else Constraints(grammar)
        budget = _thinking_budget(options, max_tokens)
        if grammar is None and budget is None:
            return None
        reasoning_start = added.get(markers.start) if phase is Phase.UNDECIDED else None
        return Constraints(grammar, added[markers.end], budget, reasoning_start)


def _thinking_budget(options: Options, limit: int) -> int | None:
    """Returns how many tokens the reasoning may take, or None if it has no limit."""
    if options.thinking_budget == -1:
        return None
    budgets = [] if options.thinking_budget is None else [options.thinking_budget]
    if options.max_tokens not in (None, -1) and limit // 4 >= MIN_ANSWER_TOKENS and not options.ignore_eos:
        budgets.append(limit - min(limit // 4, MAX_ANSWER_TOKENS))
    return min(budgets, default=None)


def _lost_its_reasoning(messages: list[Message]) -> bool:
    """Guesses whether the client strips reasoning. A model often skips thinking on one turn, but seldom on all."""
    turns = [message for message in messages if message.role == "assistant"]
    return bool(turns) and not any(turn.reasoning for turn in turns)
