"""The files under deploy/ name only metrics and flags that exist."""

import json
import re
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from snugllm._cli import main, serve
from snugllm._engine.messages import DraftStats, EngineStats
from snugllm._server.metrics import Metrics, render

DEPLOY = Path(__file__).parents[2] / "deploy"


def test_the_dashboard_names_only_our_metrics_and_labels():
    stats = EngineStats(0, 0, 0, 1, 0, 0, 0, 0, 0, host_slabs_total=1, speculation=DraftStats(0, 0, ()))
    text = render([Metrics("model", {}, stats, engine) for engine in range(2)]).decode()
    labels = {s.name: {*s.labels} for family in text_string_to_metric_families(text) for s in family.samples}
    panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]

    for target in (target for panel in panels for target in panel["targets"]):
        names = re.findall(r"(?:vllm|snugllm):\w+", target["expr"])
        used = {*re.findall(r"by \((\w+)\)", target["expr"]), *re.findall(r"{(\w+)=", target["expr"])}
        assert names and all(used <= labels[name] for name in names)


def compose():
    service = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["snugllm"]
    return service["command"], int(service["stop_grace_period"].removesuffix("s"))


def kubernetes():
    pod = next(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    return container["args"], pod["terminationGracePeriodSeconds"] - pause


@pytest.mark.parametrize("read", [compose, kubernetes])
def test_the_image_takes_the_arguments_and_has_time_to_drain(read, monkeypatch):
    served = []
    monkeypatch.setattr(serve, "serve", lambda options, server: served.append(server) or 0)
    entry_point = json.loads((DEPLOY / "Dockerfile").read_text().rpartition("ENTRYPOINT")[2])
    arguments, grace = read()

    assert main([*entry_point[1:], *arguments]) == 0

    assert served[0].host == "0.0.0.0" and served[0].shutdown_timeout < grace
