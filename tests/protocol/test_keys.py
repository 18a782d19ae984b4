"""Key files as people copy them."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lossfleet.protocol.network import keys


def written(folder, data):
    (folder / "key").touch(0o600)
    (folder / "key").write_bytes(data)
    return folder / "key"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("form", "encoding"),
    [
        ("{}", "ascii"),
        ("{}\r\n", "ascii"),
        ("\n\n  {} \n\n", "ascii"),
        ("{}\r\n", "utf-8-sig"),
        ("{}\r\n", "utf-16"),
    ],
)
def test_a_key_survives_editors_and_shells(form, encoding, key_file, tmp_path):
    copy = written(tmp_path, form.format(key_file.read_text().strip()).encode(encoding))
    assert keys.read(copy).node_secret == keys.read(key_file).node_secret


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda key: b"", "is empty"),
        (lambda key: b"\r\n", "is empty"),
        (lambda key: key[:-5], "is cut short"),
        (lambda key: key[:5], "is cut short"),
        (lambda key: key + key, "is not a lossfleet key"),
        (lambda key: key + b"\xff", "is not text"),
    ],
)
def test_a_damaged_key_is_named_with_the_cause_and_not_shown(damage, cause, key_file, tmp_path):
    path = written(tmp_path, damage(key_file.read_bytes()))
    with pytest.raises(ValueError, match=f"{path} {cause}") as caught:
        keys.read(path)
    assert key_file.read_text()[16:32] not in str(caught.value)


def test_a_key_given_in_place_of_its_path_is_not_repeated(key_file, monkeypatch):
    monkeypatch.setenv("LOSSFLEET_KEY_FILE", key_file.read_text())
    with pytest.raises(ValueError, match="in place of its file's path") as caught:
        keys.find(None)
    assert key_file.read_text()[16:32] not in str(caught.value)


@pytest.mark.parametrize("mode", [0o640, 0o604])
def test_a_key_that_others_can_read_warns(mode, key_file, tmp_path):
    path = written(tmp_path, key_file.read_bytes())
    path.chmod(mode)
    with pytest.warns(UserWarning, match="chmod 600"):
        keys.read(path)


def test_the_argument_comes_before_the_variable_and_the_config_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert keys.find(None) == tmp_path / "lossfleet" / "key"
    monkeypatch.setenv("LOSSFLEET_KEY_FILE", " ~/variable\n")
    assert keys.find(None) == Path.home() / "variable"
    assert keys.find("~/argument") == Path.home() / "argument"


def test_nodes_that_start_together_end_up_with_one_whole_key(tmp_path):
    def start(_):
        try:
            keys.create(tmp_path / "key")
        except FileExistsError:
            return False, keys.read(tmp_path / "key").node_public
        return True, keys.read(tmp_path / "key").node_public

    with ThreadPoolExecutor(8) as pool:
        made, publics = zip(*pool.map(start, range(8)), strict=True)
    assert (sum(made), len(set(publics))) == (1, 1)
    assert [path.name for path in tmp_path.iterdir()] == ["key"]


def test_a_key_from_the_first_release_gives_the_same_public_keys(tmp_path):
    """Release 0.1 wrote the file. It is published here, so it must never guard a node."""
    saved = Path(__file__).parents[1] / "saved" / "format_1.key"
    key = keys.read(written(tmp_path, saved.read_bytes()))
    assert key.node_public == b":7&YLz$H?gKws@kp5/g=<r57N+z/(DlMLcpZ:d>t"
    assert key.trainer_public == b"99W2LFY=EP-iNk^5/&8U)[0*BZmg[T+}@mG9N1:I"
