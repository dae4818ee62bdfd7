"""Tests which files a model's name stands for. The downloads themselves are tested in startup/test_downloads.py."""

import pytest

from tests.support import tiny
from tests.support.refusals import refused
from tidegate.checkpoint.drafter import find_drafter
from tidegate.checkpoint.formats.safetensors_file import INDEX
from tidegate.checkpoint.headers import read_headers
from tidegate.checkpoint.hub.download import downloaded
from tidegate.checkpoint.hub.locate import find, find_downloaded
from tidegate.checkpoint.open import read_model, read_text

SAFETENSORS = ["config.json", "tokenizer.json", "model.safetensors.index.json", "model-00001-of-00001.safetensors"]
CLUTTER = ["README.md", "modeling_laguna.py", "pytorch_model.bin", "original/model.safetensors"]
CLUTTER += ["consolidated.safetensors", "adapter_model.safetensors"]
PARTS = ["UD-Q4_K_XL/m-UD-Q4_K_XL-00001-of-00002.gguf", "UD-Q4_K_XL/m-UD-Q4_K_XL-00002-of-00002.gguf"]
GGUFS = ["m-Q4_K_M.gguf", "m-F16.gguf", "m-BF16.gguf", "m-DFlash-BF16.gguf", *PARTS]


pytestmark = pytest.mark.usefixtures("hub")


@pytest.fixture
def publish(hub, tmp_path):
    """Makes owner/repo of small files with these names."""

    def publish(files):
        for file in files:
            (tmp_path / "repo" / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "repo" / file).write_text(file)
        hub.publish("owner/repo", tmp_path / "repo")

    return publish


def names(remote):
    return sorted(file.name for file in remote.files)


def test_a_local_path_wins_over_a_repository(tmp_path, monkeypatch):
    (tmp_path / "owner/repo").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert find("owner/repo") == tmp_path / "owner/repo"


@pytest.mark.parametrize("name", ["", "laguna", "models/laguna.gguf", "/no/such", "./a/b", "a/b/c"])
def test_a_mistyped_path_is_not_looked_up(name):
    with refused("does not exist"):
        find(name)


def test_only_weights_and_their_side_files_are_downloaded(publish, hub):
    publish(SAFETENSORS + CLUTTER + GGUFS)
    folder = downloaded(find("owner/repo"))
    assert sorted(hub.downloaded) == sorted(path.name for path in folder.iterdir()) == sorted(SAFETENSORS)


@pytest.mark.parametrize("first", ["layers-0.safetensors", "model.safetensors-00001-of-00002.safetensors"])
def test_shards_may_have_any_name(tmp_path, hub, first):
    repo = tiny.write_laguna(tmp_path / "repo")
    index = (repo / INDEX).read_text()
    for shard, name in zip(sorted(repo.glob("*.safetensors")), (first, "outside.safetensors"), strict=True):
        index = index.replace(shard.name, name)
        shard.rename(repo / name)
    (repo / INDEX).write_text(index)
    hub.publish("owner/repo", repo)
    assert read_headers("owner/repo").config == read_model(repo).config
    assert hub.sent_bytes < 2**17
    folder = downloaded(find("owner/repo"))
    assert read_model(folder).config == read_model(repo).config and find_downloaded("owner/repo") == folder


@pytest.mark.parametrize(
    ("tag", "files"),
    [("q4_k_m", ["m-Q4_K_M.gguf"]), ("F16", ["m-F16.gguf"]), ("m-BF16", ["m-BF16.gguf"]), ("Q4_K_XL", PARTS)],
)
def test_a_tag_picks_one_gguf_with_all_its_parts(publish, hub, tag, files):
    publish(SAFETENSORS + CLUTTER + GGUFS)
    path = downloaded(find(f"owner/repo:{tag}"))
    assert (path.read_text(), hub.downloaded) == (files[0], files)
    assert find_downloaded(f"owner/repo:{tag}") == path


def test_a_lone_gguf_needs_no_tag(publish):
    publish(CLUTTER + PARTS)
    assert names(find("owner/repo")) == PARTS


@pytest.mark.parametrize(
    ("files", "name", "cause"),
    [
        (GGUFS, "owner/repo", "5 GGUF models .*m-Q4_K_M"),
        (GGUFS, "owner/repo:Q4_K", "0 GGUF models that end in Q4_K .*m-Q4_K_M"),
        (GGUFS, "owner/repo:BF16", "2 GGUF models .*: m-BF16, m-DFlash-BF16"),
        (SAFETENSORS, "owner/repo:Q4_K_M", "without :Q4_K_M"),
        (CLUTTER, "owner/repo", "GGUF or safetensors"),
    ],
)
def test_nothing_is_downloaded_on_a_guess(publish, files, name, cause):
    publish(files)
    with refused(cause):
        find(name)


def test_a_ggufs_own_drafter_comes_from_the_models_commit(publish):
    publish(GGUFS)
    model = downloaded(find("owner/repo:Q4_K_XL"))
    publish(["README.md"])
    drafter = downloaded(find_drafter("auto", model))
    assert drafter == model.parents[1] / "m-DFlash-BF16.gguf" == find_drafter("auto", model)
    assert find_downloaded("owner/repo:BF16") is None


def test_a_drafter_is_its_config_and_one_file(publish, tmp_path):
    publish(["config.json", "model.safetensors", *CLUTTER])
    assert names(find_drafter("owner/repo", tmp_path)) == ["config.json", "model.safetensors"]


def test_a_model_is_not_downloaded_in_place_of_a_drafter(publish, tmp_path):
    publish(SAFETENSORS + PARTS)
    with refused("no DFlash drafter in owner/repo"):
        find_drafter("owner/repo", tmp_path)


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("owner/repo", "model-00002-of-00002.safetensors"),
        ("owner/repo", "model.safetensors.index.json"),
        ("owner/repo", "tokenizer.json"),
        ("owner/repo:Q8_0", "m-Q8_0-00002-of-00002.gguf"),
    ],
)
def test_a_checkpoint_is_here_only_if_all_of_it_is(tmp_path, hub, name, lost):
    snapshot = tiny.write_laguna(tmp_path / "cache/models--owner--repo/snapshots" / ("0" * 40))
    for part in (1, 2):
        (snapshot / f"m-Q8_0-0000{part}-of-00002.gguf").touch()
    assert read_text(find("owner/repo")).name == "owner/repo"
    assert find_downloaded(name)
    (snapshot / lost).unlink()
    assert find_downloaded(name) is None
    assert hub.requests == 0


@pytest.mark.parametrize("ignores_ranges", [False, True])
@pytest.mark.parametrize("name", ["owner/repo", "owner/repo:Q8_0"])
def test_a_plan_fetches_only_headers(tmp_path, hub, monkeypatch, name, ignores_ranges):
    repo = tiny.write_laguna(tmp_path / "repo")
    gguf = tiny.write_laguna_gguf(repo / "m-Q8_0.gguf", split=True)
    hub.publish("owner/repo", repo)
    hub.ignores_ranges = ignores_ranges
    monkeypatch.setattr("tidegate.checkpoint.hub.headers.GGUF_STEP_BYTES", 2**12)  # so a header takes several
    headers_only, whole = read_headers(name), read_model(gguf if ":" in name else repo)
    assert (headers_only.config, headers_only.head.nbytes) == (whole.config, whole.head.nbytes)
    assert ignores_ranges or hub.sent_bytes < 2**17
    assert not (tmp_path / "cache").exists()
