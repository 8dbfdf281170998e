from types import SimpleNamespace

import pytest
from support.adapters import save_adapter
from support.exporters import load_oracle


@pytest.fixture(scope="session")
def tuned(toy_model, tmp_path_factory):
    """Two adapters of the toy model, which no test may change. `oracles` has the base model under None."""
    base, folder = load_oracle(toy_model), tmp_path_factory.mktemp("adapters")
    oracles = {name: save_adapter(folder / name, base, seed) for seed, name in enumerate(("a", "b"))}
    return SimpleNamespace(a=folder / "a", b=folder / "b", oracles=oracles | {None: base})
