"""Names as people type them."""

import pytest

from snugllm._config import hub
from snugllm._config.gguf.file_names import choose_model, companions
from snugllm._errors import ConfigError

COMPANIONS = [
    "mmproj-F16.gguf",
    "mmproj-BF16.gguf",
    "mtp-gemma-4-Q8_0.gguf",
    "imatrix_unsloth.gguf",
    "README.md",
]
REPOSITORY = [
    *(
        f"gemma-4-{tag}.gguf"
        for tag in ("Q4_K_M", "UD-Q4_K_M", "UD-Q4_K_XL", "Q4_K_S", "Q8_0", "IQ4_NL", "F16")
    ),
    *(f"BF16/gemma-4-BF16-0000{part}-of-00002.gguf" for part in (1, 2)),
    *COMPANIONS,
]


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        ("q4_k_m", "gemma-4-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "gemma-4-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "gemma-4-UD-Q4_K_XL.gguf"),
        ("Q8_0", "gemma-4-Q8_0.gguf"),
        ("F16", "gemma-4-F16.gguf"),
        ("BF16", "BF16/gemma-4-BF16-00001-of-00002.gguf"),
        ("mtp-gemma-4-Q8_0.gguf", "mtp-gemma-4-Q8_0.gguf"),
    ],
)
def test_a_tag_picks_one_model(tag, chosen):
    assert choose_model("owner/repo", REPOSITORY, tag) == chosen


@pytest.mark.parametrize("tag", [None, "Q4_0"])
def test_google_s_name_is_found(tag):
    name = "gemma-4-31B_q4_0-it.gguf"
    assert choose_model("owner/repo", [name, "gemma-4-31B-it-mmproj.gguf", *COMPANIONS], tag) == name


@pytest.mark.parametrize("tag", [None, "Q4_K_M"])
def test_a_name_that_ends_in_imatrix_is_the_model_where_there_is_no_other(tag):
    name = "gemma-4-Q4_K_M-imatrix.gguf"
    assert choose_model("owner/repo", [name, *COMPANIONS], tag) == name
    assert choose_model("owner/repo", [name, "gemma-4-Q4_K_M.gguf"], tag) == "gemma-4-Q4_K_M.gguf"


@pytest.mark.parametrize("tag", [None, "Q4_K", "Q5_K_M", "gemma-4"])
def test_an_unclear_choice_lists_the_candidates(tag):
    with pytest.raises(ConfigError, match=r"owner/repo:TAG.*00001-of-00002.gguf, .*Q4_K_S") as caught:
        choose_model("owner/repo", REPOSITORY, tag)
    assert "mmproj" not in str(caught.value) and "00002-of" not in str(caught.value)


def test_the_likeliest_projector_shares_the_name_and_has_the_trained_precision():
    assert companions("BF16/gemma-4-BF16.gguf", REPOSITORY, "projector")[0] == "mmproj-BF16.gguf"
    files = [
        "mmproj-other-BF16.gguf",
        "mmproj-tuned-Q8_0.gguf",
        "mmproj-tuned-F16.gguf",
        "far/mmproj-tuned.gguf",
    ]
    assert companions("tuned-Q8_0.gguf", files, "projector") == [files[2], files[1], files[0]]


def test_local_names(tmp_path):
    def fetch(name):
        return hub.fetch(str(name), what="config").relative_to(tmp_path).as_posix()

    (tmp_path / "BF16").mkdir()
    for name in (*REPOSITORY, "sha256-0a1b"):
        (tmp_path / name).write_bytes(b"GGUF")
    first = "BF16/gemma-4-BF16-00001-of-00002.gguf"
    assert fetch(tmp_path / "BF16") == fetch(f"{tmp_path}:bf16") == first
    assert fetch(tmp_path / first.replace("00001", "00002")) == first
    assert fetch(tmp_path / "sha256-0a1b") == "sha256-0a1b"
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(ConfigError, match="several GGUF models"):
        fetch(tmp_path)
    (tmp_path / "model.safetensors").touch()
    assert (fetch(tmp_path), fetch(f"{tmp_path}:Q8_0")) == (".", "gemma-4-Q8_0.gguf")
    with pytest.raises(ConfigError, match="There is no file"):
        fetch(tmp_path / "absent.gguf")
