"""Downloads a checkpoint and its drafter, unless they are cached or their headers show that they cannot run."""

from pathlib import Path

from tidegate.checkpoint.drafter import find_drafter, refuse_config_alone, refuse_hybrid_target, with_drafter
from tidegate.checkpoint.hub.cache import commit_of, remove_orphans, repository_of
from tidegate.checkpoint.hub.download import download, missing_bytes
from tidegate.checkpoint.hub.headers import copy_headers, scratch_cache
from tidegate.checkpoint.hub.locate import Announce, Remote, find
from tidegate.checkpoint.open import read_model, read_text
from tidegate.distributed.topology import Topology
from tidegate.engine.settings import Settings
from tidegate.errors import TidegateError
from tidegate.startup.hardware import hardware_for_serving, plan_for


def fetch_model(name: str, settings: Settings, announce: Announce) -> Path:
    """Returns the local path of the model, after downloading whatever is missing."""
    model = find(name, settings.revision, announce)
    if isinstance(model, Path) and (repo := repository_of(model)) and not Path(name).exists():
        remove_orphans(repo)
        update = "" if settings.revision else "; --revision main looks for a newer one"
        announce(f"Using commit {commit_of(model)!s:.7} of {repo}, which is on this machine{update}")
    if isinstance(model, Remote) or settings.dflash:
        download(_checked_downloads(model, settings), announce)
    return model if isinstance(model, Path) else model.path()


def _checked_downloads(model: Path | Remote, settings: Settings) -> list[Remote]:
    """Returns the model and drafter that need downloading, after checking from their headers that they can run."""
    with scratch_cache() as scratch:
        headers, drafter = copy_headers(model, scratch), None
        if settings.dflash:
            refuse_config_alone(settings.dflash)
            try:
                drafter = find_drafter(settings.dflash, headers)
            except TidegateError:
                refuse_hybrid_target(read_model(headers))  # Advice on naming a drafter would then mislead.
                raise
        remotes = [source for source in (model, drafter) if isinstance(source, Remote)]
        if any(map(missing_bytes, remotes)):
            stored = read_model(headers)
            read_text(headers)
            if drafter:
                stored = with_drafter(stored, copy_headers(drafter, scratch, is_drafter=True))
            plan_for(stored, settings, hardware_for_serving(settings, Topology.of(settings).ranks_on_node))
    return remotes
