"""The files that a short name such as `laguna` may stand for, described well enough to plan with no network."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from tidegate.checkpoint.assemble import assemble
from tidegate.checkpoint.families import json_family, json_spec
from tidegate.checkpoint.formats.fields import Fields, read_json
from tidegate.checkpoint.formats.implied import ImpliedTensors
from tidegate.checkpoint.stored import StoredMatrix, StoredModel
from tidegate.checkpoint.transforms.yarn import with_yarn
from tidegate.kernels.quant.formats import Format

CATALOGUE, CONFIGS = Path(__file__).with_name("catalogue.toml"), Path(__file__).with_name("configs")


@dataclass(frozen=True)
class CatalogueFile:
    """A row of catalogue.toml, which explains the fields."""

    config: Path
    drafter: Path | None
    name: str
    gb: float
    formats: Mapping[str, str]
    rope_scale: float | None = None
    has_drafter: bool = False

    def imply_model(self) -> StoredModel:
        """Returns the shapes and formats that the file is expected to have. The weights cannot be read."""
        config = read_json(self.config)
        model = assemble(json_spec(config), _ListedTensors(config, self.formats), json_family(config).gguf_names)
        if self.rope_scale is None:
            return model
        return replace(model, config=with_yarn(model.config, {"factor": self.rope_scale}))


def catalogue_files(name: str) -> list[CatalogueFile]:
    """Returns the files for a short name, best quality first. Any other name has none, and a local path wins."""
    family = tomllib.loads(CATALOGUE.read_text(encoding="utf-8")).get(name.lower())
    if family is None or Path(name).exists():
        return []
    drafter = CONFIGS / family["drafter"] if "drafter" in family else None
    return [CatalogueFile(CONFIGS / family["config"], drafter, **row) for row in family["files"]]


class _ListedTensors(ImpliedTensors):
    """Gives each matrix the format of the first pattern that matches its name."""

    def __init__(self, config: Fields, formats: Mapping[str, str]) -> None:
        super().__init__(config)
        self._formats = formats

    def matrix(self, stem: str, rows: int, columns: int) -> StoredMatrix:
        format = next(Format[name] for pattern, name in self._formats.items() if re.search(pattern, stem))
        return self._placeholder(format, rows, columns)

    def stack(self, stem: str, count: int, rows: int, columns: int, *, parts: int = 1) -> list[StoredMatrix]:
        return [self.matrix(stem, rows, columns)] * (count * parts)
