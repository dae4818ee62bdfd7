"""Chooses the catalogue's best file for a machine, and says why."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tidegate.checkpoint.drafter import AUTO, with_drafter
from tidegate.checkpoint.hub.locate import find_downloaded
from tidegate.checkpoint.open import read_model
from tidegate.engine.settings import Settings
from tidegate.errors import TidegateError
from tidegate.planning.catalogue import CatalogueFile
from tidegate.planning.estimate import bytes_on_disk, estimate_decode
from tidegate.planning.plan import Plan
from tidegate.planning.planner import USEFUL_CONTEXT
from tidegate.startup.hardware import Hardware, plan_for
from tidegate.units import GIB

DEFAULT_DEPTH = 4096  # Speeds are stated at this many tokens of context.
MIN_SPEEDUP = 2  # A file must be this many times as fast to replace a downloaded one that does not fit.


@dataclass(frozen=True)
class Candidate:
    file: CatalogueFile
    quality_rank: int  # 0 is the best
    downloaded: Path | None
    plan: Plan
    tokens_per_s: float
    has_context: bool  # The plan has the requested context or, without -c, enough for an agent.

    @property
    def fits(self) -> bool:
        return self.has_context and not bytes_on_disk(self.plan)


@dataclass(frozen=True)
class Choice:
    best: Candidate
    reason: str
    next_best: Candidate | None

    def describe(self) -> list[str]:
        lines = [f"model    {_summary(self.best)}", f"why      {self.reason}"]
        if other := self.next_best:
            quality = "higher" if other.quality_rank < self.best.quality_rank else "lower"
            lines.append(f"next     {_summary(other)}; {quality} quality. To use it, give its name as the model")
        return lines


def choose_file(files: Sequence[CatalogueFile], settings: Settings, hardware: Hardware) -> Choice:
    """Chooses among `files`, which come best quality first. Downloads count only if `hardware` is this machine."""
    if settings.revision:
        raise TidegateError(f"--revision belongs to one repository; name it, as in {files[0].name}")
    candidates, refusal = [], ""
    for rank, file in enumerate(files):
        if settings.dflash == AUTO and not file.has_drafter:
            continue
        try:
            candidates.append(_candidate(file, rank, settings, hardware))
        except TidegateError as error:
            # An AMD GPU has no kernels for the smallest files, which would hide why the others are refused.
            if not (hardware.machine.is_amd and refusal):
                refusal = f"; for {file.name}, {error}"
    if not candidates:
        raise TidegateError(f"no file of this model can run here{refusal or '; none comes with a drafter'}")
    best, reason = _best(candidates)
    if settings.dflash == AUTO:
        reason += ", among those that come with a drafter"
    others = sorted((other for other in candidates if other is not best), key=_preference)
    # A file that is both slower and of lower quality is no alternative.
    useful = [other for other in others if other.quality_rank < best.quality_rank or _is_faster(other, best)]
    return Choice(best, reason, next(iter(useful or others), None))


def _candidate(file: CatalogueFile, rank: int, settings: Settings, hardware: Hardware) -> Candidate:
    # Publishers replace files under the same name, so a downloaded one is planned from its own headers.
    downloaded = find_downloaded(file.name) if hardware.is_this_machine else None
    model = read_model(downloaded) if downloaded else file.imply_model()
    if settings.dflash and file.drafter:
        model = with_drafter(model, file.drafter)
    plan = plan_for(model, settings, hardware)
    estimate = estimate_decode(plan, hardware.speeds, min(DEFAULT_DEPTH, plan.context), settings.split)
    has_context = plan.context >= (settings.context or min(USEFUL_CONTEXT, model.config.max_context))
    return Candidate(file, rank, downloaded, plan, estimate.tokens_per_s, has_context)


def _best(candidates: list[Candidate]) -> tuple[Candidate, str]:
    """Returns the candidate to use, and the reason to show the user."""
    best = min(candidates, key=_preference)
    local = min((candidate for candidate in candidates if candidate.downloaded), key=_preference, default=None)
    if local and local.fits:
        return local, "it is already downloaded, and fits in memory"
    # Otherwise a start with a little less memory free than usual would begin another download.
    if local and local.has_context >= best.has_context and best.tokens_per_s < MIN_SPEEDUP * local.tokens_per_s:
        return local, f"it is already downloaded, and no better file is {MIN_SPEEDUP} times as fast"
    if best.fits:
        return best, f"it has the best quality that fits in memory with {_context(best)} of context"
    if best.has_context:
        return best, "no file fits in memory with enough context, and this one is the fastest"
    return best, f"no file fits {USEFUL_CONTEXT // 1024}K of context, and this is the fastest with the longest context"


def _preference(candidate: Candidate) -> tuple[float, ...]:
    """Sorts the files that fit by quality, and after them the others by context and then by speed."""
    if candidate.fits:
        return 0, candidate.quality_rank
    return 1, -min(candidate.plan.context, USEFUL_CONTEXT), -candidate.tokens_per_s


def _is_faster(one: Candidate, other: Candidate) -> bool:
    return round(one.tokens_per_s) > round(other.tokens_per_s)


def _context(candidate: Candidate) -> str:
    context = candidate.plan.context
    return f"{context:,} tokens" if context % 1024 else f"{context // 1024}K"


def _summary(candidate: Candidate) -> str:
    size = "downloaded" if candidate.downloaded else f"{candidate.file.gb:.0f} GB"
    text = f"{candidate.file.name} ({size}): {_context(candidate)} of context, "
    if on_disk := bytes_on_disk(candidate.plan):
        text += f"{on_disk / GIB:.1f} GiB read from disk, "
    return f"{text}an estimated {candidate.tokens_per_s:.0f} tok/s"
