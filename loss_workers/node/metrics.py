"""A node's counters as a Prometheus page. It holds nothing that a trainer sent."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ...protocol.errors import FleetError
from ...protocol.network.addresses import Address
from .server import Node
from .service import COUNTERS

_GAUGES = {
    "workers": "Workers that are running.",
    "busy": "Workers that hold a group of samples.",
    "queued": "Chunks that wait for a worker.",
    "trainers": "Trainers that are connected.",
    "draining": "1 while the node drains.",
}


class _NodeCollector(Collector):
    """A node's status report, in the form that Prometheus collects."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def collect(self) -> Iterator[Metric]:
        report = self._node.report()
        for name, text in _GAUGES.items():
            yield GaugeMetricFamily(f"lossfleet_{name}", text, float(report[name]))
        for name, text in COUNTERS.items():
            yield CounterMetricFamily(f"lossfleet_{name}", text, report[name])


def publish(node: Node, listen: Address) -> Address:
    registry = CollectorRegistry()
    registry.register(_NodeCollector(node))
    try:
        server, _ = start_http_server(listen.port, listen.host, registry)
    except OSError as error:
        raise FleetError(f"cannot serve metrics on {listen}: {error.strerror}.") from None
    return listen._replace(port=server.server_port)
