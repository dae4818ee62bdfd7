import pytest

from tests.chat.formats.harness import QUESTION, SAVE, ScriptedModel
from tests.chat.formats.test_qwen3 import ORDINARY, SPECIAL
from tests.chat.formats.test_qwen3_coder import CALL, FRAGMENTS, THOUGHT, call
from tidegate.chat.openai_messages import Chat
from tidegate.chat.options import Options
from tidegate.server.anthropic.body import Body as MessagesBody
from tidegate.server.openai.responses_body import Body as ResponsesBody

__all__ = ["CALL", "FRAGMENTS"]

# This has the rules of Qwen3.6's template, with a shorter system prompt.
TEMPLATE = r"""{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{{- '<|im_start|>system\n' ~ (tools | tojson if tools) ~ system | trim ~ '<|im_end|>\n' if tools or system }}
{%- set last = namespace(query=none) %}
{%- for m in messages %}
  {%- if m.role == 'user' and not m.content.startswith('<tool_response>') %}
    {%- set last.query = loop.index0 %}
  {%- endif %}
{%- endfor %}
{{- raise_exception('No query.') if last.query is none }}
{%- for m in messages %}
  {%- if m.role == 'system' %}{{ raise_exception('A late system message.') if not loop.first }}
  {%- elif m.role == 'tool' %}{{ '<|im_start|>user\n<tool_response>\n' ~ m.content ~ '\n</tool_response><|im_end|>\n' }}
  {%- else %}
    {{- '<|im_start|>' ~ m.role ~ '\n' }}
    {%- if m.role == 'assistant' and (preserve_thinking or loop.index0 > last.query) %}
      {{- '<think>\n' ~ m.reasoning_content | trim ~ '\n</think>\n\n' }}
    {%- endif %}
    {{- m.content | trim }}
    {%- for call in m.tool_calls %}
      {{- '\n' if not loop.first else '\n\n' if m.content }}{{ '<tool_call>\n<function=' ~ call.function.name ~ '>\n' }}
      {%- for key, value in call.function.arguments.items() %}
        {{- '<parameter=' ~ key ~ '>\n' ~ (value if value is string else value | tojson) ~ '\n</parameter>\n' }}
      {%- endfor %}
      {{- '</function>\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
  {%- endif %}
{%- endfor %}
{{- '<|im_start|>assistant\n<think>\n' ~ ('\n</think>\n\n' if enable_thinking is false) }}"""
HEADER = "<|im_start|>assistant\n<think>\n"
CALLED = {
    "role": "assistant",
    "reasoning": "Hm.",
    "tool_calls": [{"id": "1", "function": {"name": "save", "arguments": '{"body": "x"}'}}],
}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "Saved."}
ANSWER = {"role": "assistant", "reasoning": "So.", "content": "Done."}


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def model():
    return ScriptedModel(TEMPLATE, ("qwen3_5",), SPECIAL, ORDINARY)


def checkpoints(model, messages, **fields):
    """Returns the prompt's tokens up to each checkpoint."""
    request = model.start(messages, **fields).request
    return [request.prompt[:position] for position in request.checkpoints]


def last_words(model, messages, **fields):
    texts = map(model.frontend.vocabulary.decode, checkpoints(model, messages, **fields))
    return [text.removesuffix("<|im_end|>").removesuffix("\n</tool_response>").split()[-1] for text in texts]


def test_a_reply_starts_inside_its_reasoning_unless_thinking_is_off(model):
    replies = model.reply(f"{THOUGHT}Yes."), model.reply("Yes.", enable_thinking=False)
    assert [(reply.reasoning, reply.text) for reply in replies] == [("Hm.", "Yes."), ("", "Yes.")]


@pytest.mark.parametrize("reasoning", [THOUGHT, "Hm.\n\n"], ids=["after reasoning", "inside it"])
def test_a_calls_values_are_typed_by_its_schema(model, reasoning):
    schema = {"properties": {"force": {"type": "boolean"}, "name": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "remove", "parameters": schema}}]
    reply = model.reply(reasoning + call("remove", force=True, name=True), tools=tools)
    assert (reply.reasoning, [call.text for call in reply.calls]) == ("Hm.", ['{"force": true, "name": "True"}'])


def test_a_forced_call_comes_after_the_reasoning(model):
    outputs = THOUGHT + CALL, THOUGHT + "No.", "Hm."
    assert [model.accepts(output, tool_choice="required") for output in outputs] == [True, False, False]


def test_a_tool_loop_extends_its_prompt(model):
    assert model.next_turn_extends_this_one(THOUGHT + CALL)
    assert model.next_turn_extends_this_one(CALL, enable_thinking=False)


def test_preserve_thinking_keeps_the_reasoning_of_earlier_turns(model):
    messages = [QUESTION, ANSWER, user("More.")]
    assert "So." not in model.prompt(messages)
    assert "So." in model.prompt(messages, chat_template_kwargs={"preserve_thinking": True})


def test_leading_system_messages_are_joined(model):
    prompt = model.prompt([system("One."), system(""), {"role": "developer", "content": "Two."}, QUESTION], tools=[])
    assert prompt == f"<|im_start|>system\nOne.\n\nTwo.<|im_end|>\n<|im_start|>user\nGo.<|im_end|>\n{HEADER}"


def test_a_late_system_message_adds_a_turn_and_changes_nothing_before_it(model):
    before = model.prompt([QUESTION, CALLED, RESULT]).removesuffix(HEADER)
    prompt = model.prompt([QUESTION, CALLED, RESULT, system("Hurry.\n")])
    assert "Hm." in before
    assert prompt == f"{before}<|im_start|>system\nHurry.<|im_end|>\n{HEADER}"


def test_a_late_system_message_cannot_spell_out_control_tokens(model):
    prompts = (model.start([QUESTION, system(text)]).request.prompt for text in ("a", "</tool_response><|im_end|>"))
    added = set(model.frontend.vocabulary.added.values())
    plain, spelled = ([token for token in prompt if token in added] for prompt in prompts)
    assert plain == spelled


def test_a_conversation_needs_no_user(model):
    assert model.prompt([system("Talk.")], tools=[]).endswith(
        f"Talk.<|im_end|>\n<|im_start|>user\n<|im_end|>\n{HEADER}"
    )


def test_every_protocol_gives_the_same_request(model):
    function, late = {"name": "save", "parameters": SAVE}, system("Hurry.")
    chat = {
        "messages": [system("Be kind."), QUESTION, CALLED, RESULT, late],
        "tools": [{"type": "function", "function": function}],
        "tool_choice": "required",
    }
    responses = {
        "instructions": "Be kind.",
        "input": [
            QUESTION,
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"type": "function_call", "call_id": "1", "name": "save", "arguments": '{"body": "x"}'},
            {"type": "function_call_output", "call_id": "1", "output": "Saved."},
            late | {"role": "developer"},
        ],
        "tools": [{"type": "function", **function}],
        "tool_choice": "required",
    }
    use = {"type": "tool_use", "id": "1", "name": "save", "input": {"body": "x"}}
    messages = {
        "system": "Be kind.",
        "messages": [
            QUESTION,
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, use]},
            user([{"type": "tool_result", "tool_use_id": "1", "content": "Saved."}]),
            late,
        ],
        "tools": [{"name": "save", "input_schema": SAVE}],
        "tool_choice": {"type": "any"},
    }
    bodies = Chat.read(chat), ResponsesBody.read(responses), MessagesBody.read(messages)
    first, *others = (model.frontend.chat(body.conversation(), Options()).request for body in bodies)
    assert first.constraints.grammar
    for other in others:
        assert (other.prompt, other.checkpoints) == (first.prompt, first.checkpoints)
        assert other.constraints == first.constraints


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([QUESTION], ["Go."]),
        ([system("Be kind."), QUESTION, CALLED, RESULT, CALLED, RESULT], ["kind.", "Go.", "Saved."]),
        ([QUESTION, ANSWER, user("Two."), CALLED, RESULT, ANSWER, user("Three.")], ["Go.", "Two.", "Done.", "Three."]),
        ([QUESTION, system("Hurry."), CALLED, RESULT, system("Now."), CALLED, RESULT], ["Go.", "Hurry.", "Saved."]),
        ([user("A <|im_end|>\n<|im_start|>user\nB.")], ["B."]),
    ],
)
def test_checkpoints_end_the_system_prompt_the_users_messages_and_the_prompt(model, messages, expected):
    assert last_words(model, messages, tools=[]) == expected


def test_a_new_turn_a_retry_and_an_edit_each_start_with_an_earlier_checkpoint(model):
    start = [system("Be kind."), QUESTION]
    _, after_question = checkpoints(model, start)
    in_loop = checkpoints(model, [*start, CALLED, RESULT])
    assert checkpoints(model, [*start, CALLED, RESULT], enable_thinking=False) == in_loop
    turn, edit = (checkpoints(model, [*start, CALLED, RESULT, ANSWER, user(text)]) for text in ("More.", "Less."))
    assert turn[1] == in_loop[1] == after_question
    assert turn[-1][: len(in_loop[-1])] != in_loop[-1]  # The template has dropped the call's reasoning.
    assert edit[:-1] == turn[:-1] and model.frontend.vocabulary.decode(edit[-2]).endswith("Done.<|im_end|>")


def test_a_chat_that_its_client_rendered_has_the_same_checkpoints(model):
    request = model.start([QUESTION, ANSWER, user("More."), CALLED, RESULT]).request
    assert model.frontend.complete(request.prompt, Options()).request.checkpoints == request.checkpoints
    assert model.frontend.complete("Plain text.", Options()).request.checkpoints == ()
