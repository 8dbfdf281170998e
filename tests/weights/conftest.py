import pytest
from support.random_models import save_random_model


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    """Has experts of the real width, which is no multiple of a group of 128."""
    folder = tmp_path_factory.mktemp("moe")
    save_random_model(
        folder,
        "gemma4-26b",
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
        num_attention_heads=2,
        head_dim=256,
        global_head_dim=512,
        num_key_value_heads=1,
        num_experts=4,
        moe_intermediate_size=704,
    )
    return folder
