"""`tidegate serve`. The engine's process starts first, and the server is imported while it loads the model."""

import importlib
import os
import socket
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from tidegate.cli.compat.translate import translate
from tidegate.cli.flags import MergeAction, Parser, add_engine_flags, add_settings_flags, settings_from
from tidegate.cli.log import copy_log_to, set_log_level
from tidegate.config.parsers import json_object
from tidegate.distributed.topology import Topology
from tidegate.engine.ipc.main_loop import EngineFactory
from tidegate.engine.ipc.process import EngineProcess
from tidegate.engine.settings import Settings
from tidegate.errors import TidegateError
from tidegate.planning.catalogue import catalogue_files
from tidegate.server.api_key import keys_from_environment, keys_from_file
from tidegate.server.settings import ServerSettings
from tidegate.server.tls import check_certificate
from tidegate.startup.start import start_engine


def main(arguments: list[str], load: EngineFactory = start_engine) -> int:
    given = parse(arguments, opens_log=True)
    if "model" not in given:
        from tidegate.checkpoint.hub.locate import DEFAULT_MODEL

        given["model"] = DEFAULT_MODEL
        _say(f"Serving {DEFAULT_MODEL}. For Laguna: tidegate serve laguna")
    if catalogue_files(given["model"]):  # Clients see the same name, whichever quantization is chosen.
        given.setdefault("model_name", given["model"])
    settings = server_settings(given)
    check_certificate(settings)
    engine_settings = settings_from(Settings, given | {"model": Path(given["model"])})
    if Topology.of(engine_settings).host:
        from tidegate.distributed.launcher import run_follower

        run_follower(replace(engine_settings, model=_resolve(given["model"], engine_settings, lambda line: None)))
        return 0
    with (
        _listen(settings) as listener,
        closing(EngineProcess(given["model"], engine_settings, _resolve, load)) as process,
    ):
        _serve(listener, process, settings, given)
    return 0


def parse(arguments: list[str], opens_log: bool = False) -> dict[str, Any]:
    """Returns the flags that were given, under the names of the fields that they set.

    A few flags of other servers, such as --hf-token, set a variable in the environment instead.
    """
    parser = _parser()
    translated = translate(arguments, parser.arities)
    given = vars(parser.parse_args(translated.arguments))
    if given.get("sleep_idle_s", -1) > 0:
        given["enable_sleep_mode"] = True
    _set_variables(translated.variables)
    if opens_log and "log_file" in given:
        copy_log_to(given["log_file"])
    for note in translated.notes:
        _say(note)
    return given


def server_settings(given: dict[str, Any]) -> ServerSettings:
    keys = [*(given.get("api_keys") or keys_from_environment())]
    for path in given.get("api_key_files", ()):
        keys += keys_from_file(path)
    return settings_from(ServerSettings, given | {"api_keys": tuple(keys)})


def _set_variables(variables: dict[str, str]) -> None:
    os.environ.update(variables)
    if variables and (constants := sys.modules.get("huggingface_hub.constants")):
        importlib.reload(constants)  # It reads the environment when it is imported, which `plan` has done already.


def _resolve(name: str, settings: Settings, announce: Callable[[str], None]) -> Path:
    from tidegate.startup.resolve import resolve_model  # Importing it late lets the engine's process start at once.

    return resolve_model(name, settings, announce)


def _serve(listener: socket.socket, process: EngineProcess, settings: ServerSettings, given: dict[str, Any]) -> None:
    from tidegate.chat.frontend import Defaults
    from tidegate.chat.options import Options
    from tidegate.chat.template import ChatTemplate
    from tidegate.cli.progress import LoadingDisplay
    from tidegate.server.access import is_loopback
    from tidegate.server.run import serve

    set_log_level(settings.log_level)
    if not settings.api_keys and not is_loopback(settings.host):
        _say(f"Anyone who can reach {settings.host} can use this server; set --api-key to keep them out.")
    if "template" in given:
        ChatTemplate(given["template"])  # This refuses a broken template without waiting for the model to load.
    thinking = {"enable_thinking": given["thinking"] == "on"} if "thinking" in given else {}
    defaults = Defaults(Options.read(given), given.get("template_arguments", {}) | thinking, given.get("template"))
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    _say(f"Listening at {'https' if settings.ssl_certfile else 'http'}://{host}:{listener.getsockname()[1]}")
    with closing(LoadingDisplay()) as display:
        serve(listener, process, settings, defaults, display.show)


def _listen(settings: ServerSettings) -> socket.socket:
    """Opens the socket before the model is loaded, so that a port in use is reported at once."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except (OSError, TypeError) as error:  # A host name that cannot be encoded raises TypeError.
        code = getattr(error, "errno", None) or 0
        reason = os.strerror(code) if code > 0 else "unknown host"
        raise TidegateError(
            f"cannot listen on {settings.host}:{settings.port} ({reason}); choose another --host or --port"
        ) from None
    # Connections inherit this option, which sends each token without waiting to fill a packet.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _say(line: str) -> None:
    print(line, file=sys.stderr)


def _template_file(path: str) -> str:
    if "{{" in path or "{%" in path:  # llama-server and vLLM also take the template itself.
        return path
    try:
        source = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise TidegateError(f"cannot read the chat template ({error}); name a Jinja file") from None
    except UnicodeError:
        raise TidegateError(f"the chat template {path} is not UTF-8 text; save it as UTF-8") from None
    if not source.strip():
        raise TidegateError(f"the chat template {path} is empty; name a Jinja file")
    return source


def _parser() -> Parser:
    parser = Parser("serve", "Serves a model. The command lines of llama-server and vllm serve work too.")
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a GGUF file, a safetensors folder, owner/repo[:QUANT] on Hugging Face, or laguna, qwen3.6-35b-a3b "
        "or qwen3.5-122b-a10b for the quantization of that model that suits this machine best",
    )
    add_engine_flags(parser)

    add_settings_flags(parser, ServerSettings, "server")
    _add_request_default_flags(parser)
    return parser


def _add_request_default_flags(parser: Parser) -> None:
    """These flags set fields of a request, so `Options` checks their values as it does a request's."""
    title = "defaults for requests (a request overrides these, and these override the model's own)"
    add = parser.add_argument_group(title).add_argument
    add("--temperature", type=float, metavar="X", help="the sampling temperature; 0 always takes the likeliest token")
    add("--top-k", type=int, metavar="N", help="sample from this many of the likeliest tokens; 0 turns it off")
    add("--top-p", type=float, metavar="X", help="sample from the likeliest tokens whose probabilities add up to this")
    add("--min-p", type=float, metavar="X", help="drop tokens below this fraction of the top token's probability")
    add("--presence-penalty", type=float, metavar="X", help="penalize tokens that have appeared; 0 turns it off")
    add("--frequency-penalty", type=float, metavar="X", help="penalize tokens for each appearance; 0 turns it off")
    add("--repetition-penalty", type=float, metavar="X", help="scale down repeated tokens' logits; 1 turns it off")
    add("--seed", type=int, metavar="N", help="the random seed; -1 picks a new one for each request")
    add("--max-tokens", type=int, metavar="N", help="the most tokens in a reply; -1 for no limit")
    add("--thinking", choices=["on", "off"], help="whether the model reasons before it answers")
    add("--thinking-budget", type=int, metavar="N", help="end the reasoning after this many tokens; -1 for no limit")
    add("--no-stop-loops", dest="stop_loops", action="store_false", help="do not stop a reply that repeats itself")
    add("--chat-template", dest="template", type=_template_file, metavar="FILE", help="a Jinja chat template to use")
    add(
        "--chat-template-kwargs",
        dest="template_arguments",
        type=json_object,
        action=MergeAction,
        metavar="JSON",
        help="more variables for the chat template",
    )
